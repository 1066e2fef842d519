"""The allow-list: which values of a script's arguments and hyperparameters are known not to be secret."""

from __future__ import annotations

import re


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


#: Names are matched as `words_of` gives them.
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|passcode|credential|webhook|bearer|cookie|(api|access|private|license)_?key"
    r"|(^|_)(pass|pw|pwd|psw|pin|otp|pat|jwt|dsn|creds?|auth|authorization|sig|signature|keys?|[a-z]*token)\d*$"
    r"|(^|_)(auth|access|api|hf)_tokens$|(db|pg|sql|user|admin)(pass|pw|pwd)$"
)
_NOT_SECRET_NAME = re.compile(
    r"(^|_)(pad|padding|eos|bos|unk|sep|cls|mask|start|end|stop|special|placeholder|image|per|max|min|num|n)_token$"
    r"|(^|_)(label|text|input|target|image|metric|sort|monitor|feature|prompt|state_dict|num|n|d)_keys?$"
    r"|(^|_)(num|n|forward|backward|single|low|high)_pass$"
)
_SETTING_NAME = re.compile(
    "(^|_)"
    + _any_of(
        """model arch architecture backbone encoder decoder head net network tokenizer variant layer module freeze
        optimizer optim opt scheduler sched schedule decay warmup loss criterion objective metric monitor reduction
        activation act nonlinearity norm normalization init initializer pooling pool padding attention attn
        implementation dataset split subset task column field sampler augment augmentation transform interpolation
        device accelerator backend strategy precision dtype amp quantization mode method algorithm algo policy
        stage phase format level language lang framework report_to seed size step epoch region booster boosting
        importance learner updater"""
    )
    + r"(e?s)?(_(name|names|type|kind|class|fn|func|function|id|config_name|name_or_path))?$"
)
_PATH_NAME = re.compile(
    "(^|_)"
    + _any_of(
        """path dir directory folder root file filename data datadir logdir outdir input output out save load resume
        checkpoint ckpt weights config cfg cache log train val valid validation eval test vocab"""
    )
    + "s?$"
)
#: Harmless under any name that is not secret.
_COMMON_WORD = re.compile(
    _any_of(
        """adam adamw adamax adagrad adadelta adafactor nadam radam sgd rmsprop lamb lars lion lbfgs muon
        relu leaky_?relu gelu silu selu elu swish mish tanh sigmoid softmax linear cosine constant exponential
        polynomial plateau onecycle mse mae l1 l2 huber bce cross_?entropy nll accuracy f1 auc mean sum max min
        cpu gpu tpu mps xla cuda(:\\d+)? nccl gloo mpi ddp fsdp deepspeed (b?f|fp|b?float|int)(8|16|32|64)(-mixed)?
        train training val valid validation eval evaluate test predict fit auto default all best first last latest
        tiny small base medium large full random uniform normal xavier kaiming zeros debug info warning error
        steps? epochs? batch layers? model loss weights? bias gradients? inputs? outputs? data rank worker scalar
        mlp cnn rnn lstm gru unet transformer (resnet|vgg|densenet|gpt)\\d{0,3} bert mnist cifar100? imagenet
        xgboost xgb lightgbm lgbm? gbtree gblinear gbdt dart goss hist approx exact
        tensorboard wandb mlflow python[\\d.]* torchrun accelerate launch run bash localhost \\d{1,3}(\\.\\d{1,3}){3}"""
    ),
    re.IGNORECASE,
)
_CONSTANT = re.compile(r"|true|false|yes|no|on|off|none|null", re.IGNORECASE)
_NUMBER = r"[-+]?(?:(?:\d[\d_]{0,11}(?:\.\d*)?|\.\d+)(?:e[-+]?\d{1,3})?|inf|nan)(?:%|[kmg]i?b?|ms|[shd])?"
_NUMBERS = re.compile(rf"[\[(]?{_NUMBER}(?:(?:, ?|[ x:/]){_NUMBER})*,?[\])]?", re.IGNORECASE)
_WORDS = re.compile(r"[\w./+-]+(?:(?:, ?|:)[\w./+-]+)*")
_PATH = re.compile(r"(?:(?:s3|gs|file|hdfs)://|[A-Za-z]:\\)?[\w./\\~*+, -]+")
_PATH_START = re.compile(r"(?:~|\.\.?)(?:/|$)|/|\w+://|[A-Za-z]:\\")
_FILE_TYPE = re.compile(
    r"\."
    + _any_of(
        """py sh ya?ml jsonl? toml ini cfg txt csv tsv parquet arrow np[yz] pth? ckpt bin safetensors h5 keras onnx
        pkl tar gz zip png jpe?g wav tfrecords? log"""
    )
    + "$"
)
_SERVER = re.compile(r"[a-z]+://(?:[\w.-]+(?::\d{1,5})?/?)?")
_LONGEST_SPECIAL_TOKEN = 32


def words_of(name: str) -> str:
    """The name in snake case: `--dbPass` and `db.pass` both give `db_pass`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).strip("_").lower()


def is_secret_name(name: str) -> bool:
    words = words_of(name)
    return bool(_SECRET_NAME.search(words)) and not _NOT_SECRET_NAME.search(words)


def is_setting_name(name: str) -> bool:
    words = words_of(name)
    return bool(_SETTING_NAME.search(words) or _PATH_NAME.search(words))


def looks_random(text: str) -> bool:
    """Whether it has a run of letters and digits like a generated key, unlike `ResNet50` or `20240131T120000`."""
    if re.search(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}|(?=\d{0,19}[a-f])[0-9a-f]{20}", text):
        return True
    runs = [run for run in re.findall(r"[A-Za-z0-9]{12,}", text) if not re.search(r"[A-Z][a-z]{7}", run)]
    pieces = [len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)) for run in runs]
    return any(count >= 5 and len(run) < 3.3 * count for run, count in zip(runs, pieces, strict=True))


def is_constant(text: str) -> bool:
    """Whether it is a boolean, or stands for no value."""
    return bool(_CONSTANT.fullmatch(text))


def is_harmless(name: str, text: str) -> bool:
    """Whether a value's form, or its form and its name together, show it harmless. The name is not a secret one."""
    words = words_of(name)
    if _NUMBERS.fullmatch(text):
        return words != "p" or not re.fullmatch(r"\d{4,}", text)  # a probability, or a PIN
    if looks_random(text):
        return False
    if words == "p":
        return bool(_PATH.fullmatch(text) and _FILE_TYPE.search(text))
    if _COMMON_WORD.fullmatch(text) or _SERVER.fullmatch(text):
        return True
    if _NOT_SECRET_NAME.search(words):
        return len(text) <= _LONGEST_SPECIAL_TOKEN
    if _PATH.fullmatch(text) and (_PATH_START.match(text) or _FILE_TYPE.search(text) or _PATH_NAME.search(words)):
        return True
    return bool(_SETTING_NAME.search(words) and _WORDS.fullmatch(text))
