"""The one recorder: schedules, collections and the writer, with no framework in it."""
