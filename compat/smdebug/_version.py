"""The release of smdebug whose API this is."""

__version__ = "1.0.34+tensortap"
