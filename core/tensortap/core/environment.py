"""The environment variables by which a launcher and the injector talk. Importing this must stay cheap."""

CONFIG = "TENSORTAP_CONFIG"
SMDEBUG_CONFIG = "SMDEBUG_CONFIG_FILE_PATH"
SAGEMAKER_CONFIG_FILE = "/opt/ml/input/config/debughookconfig.json"
TENSORBOARD_CONFIG = "TENSORBOARD_CONFIG_FILE_PATH"
SAGEMAKER_TENSORBOARD_FILE = "/opt/ml/input/config/tensorboardoutputconfig.json"
DISABLE = "TENSORTAP_DISABLE"
USE_SMDEBUG = "USE_SMDEBUG"
#: Set by a supervisor to its token (`format.keys.new_token`), so that its workers' streams join its own.
JOB = "TENSORTAP_JOB"
#: Set by a supervisor to where its trial ends up, for messages: the script itself may see only a spool.
SHOWN_PATH = "TENSORTAP_SHOWN_PATH"
#: Set by `train` to the JSON of `git.git_state` for the code, whose copy in a job has no repository.
GIT = "TENSORTAP_GIT"
#: The KMS key under which objects are written to S3.
KMS_KEY = "TENSORTAP_KMS_KEY"
#: Set by a supervisor to a private file that lists the secrets of its command, which a worker may not be given.
SECRETS = "TENSORTAP_SCRUB_FILE"
#: Set by the first injected process for its children, so that they resolve paths as it did.
ORIGIN = "TENSORTAP_ORIGIN"
#: The frameworks that a process has reported it cannot record, so that its children do not repeat the message.
NOT_ATTACHED = "TENSORTAP_NOT_ATTACHED"
