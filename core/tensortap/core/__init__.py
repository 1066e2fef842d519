"""Config, trial format and stores: what the writer and the reader of a trial share."""
