from tensortap.injector.hooks import SaveConfig, SaveConfigMode

__all__ = ["SaveConfig", "SaveConfigMode"]
