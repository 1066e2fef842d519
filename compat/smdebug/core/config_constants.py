from tensortap.core.environment import SAGEMAKER_CONFIG_FILE as DEFAULT_CONFIG_FILE_PATH
from tensortap.core.environment import SMDEBUG_CONFIG as CONFIG_FILE_PATH_ENV_STR
from tensortap.injector.session import SAGEMAKER_TRIAL as DEFAULT_SAGEMAKER_OUTDIR

__all__ = ["CONFIG_FILE_PATH_ENV_STR", "DEFAULT_CONFIG_FILE_PATH", "DEFAULT_SAGEMAKER_OUTDIR"]
