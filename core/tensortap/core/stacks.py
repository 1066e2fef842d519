"""Python stacks: whose code each frame is, what a stack is doing, and faulthandler's dumps of them."""

from __future__ import annotations

import functools
import linecache
import re
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

Origin = Literal["script", "library", "python", "tensortap"]
_MOST_SCRIPT_FRAMES = 4
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_OURS = re.compile(r"/tensortap/(injector|core|sdk|containers|trials)/")
_ORIGINAL_CALL = re.compile(r"\b(original|exec_module)\(")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_STANDARD = re.compile(r".*/lib(?:64)?/python3\.\d+t?/|(?=<frozen )")
_GENERATED = re.compile(r"/torchinductor_|/__autograph_generated_|^<eval_with_key")

#: For each activity, the library frames that show it, as `path:function`.
_IN_LIBRARIES = {
    "compile": r"torch/_dynamo/convert_frame|torch/_inductor/compile_fx|torch/utils/cpp_extension|torch/jit/_trace"
    r"|triton/(compiler|runtime/autotuner)|tensorflow/.*:(trace_function|func_graph_from_py_func)$"
    r"|jax/_src/(compiler|pjit.py:(_trace_for_jit|_pjit_lower)|interpreters/pxla.py:compile)"
    r"|mxnet/gluon/block.py:_build_cache",
    "communication": r"torch/distributed/(distributed_c10d.py:(?!get_|is_|_)|_functional_collectives)"
    r"|torch/nn/parallel/distributed.py:_(distributed_broadcast|sync_)|torch/distributed/utils.py:_(verify|sync)_"
    r"|horovod/|mpi4py/|mxnet/kvstore",
    "rendezvous": r"torch/distributed/distributed_c10d.py:init_process_group",
    "checkpoint": r"torch/serialization.py:save|safetensors/.*:save|torch/distributed/checkpoint/|keras/.*/saving/"
    r"|orbax/checkpoint/|flax/training/checkpoints"
    r"|tensorflow/python/(checkpoint|saved_model)/|.*:(_?save_(checkpoint|model|pretrained|parameters|state))$",
    "download": r"huggingface_hub/|s3transfer/|datasets/(download/|load.py|builder.py)|torch/hub.py|gdown/|filelock/"
    r"|torchvision/datasets/utils|keras/.*:get_file|urllib/request.py:urlretrieve|wandb/.*:(download|finish)",
    "network": r"(socket|ssl|http/client)\.py|urllib3?/|requests/|botocore/|httpx/",
    "evaluation": r"keras/.*:(evaluate|predict)$|lightning/.*/(evaluation|prediction)_loop"
    r"|transformers/(trainer.py:(evaluate|predict)$|generation/)"
    r"|(xgboost/core|lightgbm/basic).py:(eval_(set|train|valid)|(inplace_)?predict)$",
    "data": r"torch/utils/data/|accelerate/data_loader|keras/.*/(data_adapter|epoch_iterator)|mxnet/(gluon/data|io)/"
    r"|tensorflow/python/data/ops/iterator_ops|xgboost/(data.py|core.py:_init$)|lightgbm/basic.py:construct$",
    "backward": r"torch/autograd/__init__.py:(backward|grad)$|tensorflow/python/eager/backprop.py:gradient"
    r"|mxnet/.*:backward$",
    "update": r"torch/(optim/|nn/utils/clip_grad|amp/grad_scaler)|keras/.*/optimizers/|mxnet/gluon/trainer",
    "forward": r"keras/.*layer.py:__call__|mxnet/gluon/block.py:__call__|torch/(nn/functional|distributions/)",
    "compute": r"(xgboost/core|lightgbm/basic).py:(update|boost)$"
    r"|tensorflow/.*/polymorphic_function.py:__call__|tensorflow/python/client/session.py:run"
    r"|jax/_src/(pjit.py:|api.py:(block_until_ready|device_get)|array.py:_value)"
    r"|keras/.*/jax/trainer.py:(iterator_step|one_step)|mxnet/ndarray/ndarray.py:(asnumpy|wait_to_read|waitall)",
    "import": r"<frozen importlib",
    "lock": r"(threading|queue|multiprocessing/(connection|queues|synchronize|pool))\.py:(wait|get|join|acquire|put)",
    "person": r"(pdb|bdb|code|getpass)\.py|debugpy/|_?pydev|ipdb/|matplotlib/pyplot.py:show|ipykernel/.*:raw_input"
    r"|gradio/|uvicorn/|socketserver.py:serve_forever",
}
#: The same for the names of the script's own functions.
_IN_NAMES = {
    "checkpoint": r"checkpoint(?!ed|ing)|ckpt|^_?save($|_(model|state|weights|snapshot))|__(getstate|reduce(_ex)?)__",
    "download": r"download|upload",
    "evaluation": r"(^|_)(eval|evaluat\w+|val|valid|validat\w+|test|testing)(_|$)",
    "compile": r"compile",
}
_LIBRARY_PATTERNS = {name: re.compile(f"(tf_|pytorch_)?({pattern})") for name, pattern in _IN_LIBRARIES.items()}
_NAME_PATTERNS = {name: re.compile(pattern, re.IGNORECASE) for name, pattern in _IN_NAMES.items()}
#: The line before a dump that the supervisor has asked for.
GIL_IS_HELD = "The GIL is held."
_FATAL = re.compile(r"Fatal Python error: (.*)")
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}) in (.*)')


class Frame(NamedTuple):
    path: str
    line: int
    function: str

    @property
    def origin(self) -> Origin:
        return _describe(self.path)[0]

    def shortened(self) -> Frame:
        """With a library's path from its package on, and a script's file by its name alone."""
        return self._replace(path=_describe(self.path)[1])

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"

    def __str__(self) -> str:
        return self.place if self.function == "<module>" else f"{self.function} at {self.place}"


#: Innermost first.
Stack = Sequence[Frame]


class Summary(NamedTuple):
    """What a trial keeps of a stack.

    Attributes:
        frames: The script's innermost frames.
        inside: The library function that the first of them is in, if any.
        collective: The name of the collective that it is in, if any.
    """

    frames: tuple[Frame, ...]
    inside: Frame | None
    activities: frozenset[str]
    collective: str


@functools.lru_cache(maxsize=4096)
def _describe(path: str) -> tuple[Origin, str]:
    name = path.rpartition("/")[2]
    if _OURS.search(path):
        return "tensortap", name
    if found := _INSTALLED.match(path):
        return "library", path[found.end() :]
    if found := _STANDARD.match(path):
        return "python", path[found.end() :]
    return "library" if _GENERATED.search(path) else "script", name


@functools.lru_cache(maxsize=8192)
def _activities_of(path: str, function: str) -> frozenset[str]:
    origin, short = _describe(path)
    if origin == "script":
        return frozenset(name for name, pattern in _NAME_PATTERNS.items() if pattern.search(function))
    patterns = _LIBRARY_PATTERNS.items() if origin != "tensortap" and function != "<module>" else ()
    return frozenset(name for name, pattern in patterns if pattern.match(f"{short}:{function}"))


def _passes_on(frame: Frame) -> bool:
    """Whether a patch of ours is only making the call that the script asked for."""
    return bool(_ORIGINAL_CALL.search(linecache.getline(frame.path, frame.line)))


def summarize(stack: Stack, loop: Collection[str] = ()) -> Summary:
    """`loop` names the script's functions that hold the training loop, and so say nothing of what it does now."""
    own = [frame for frame in stack if frame.origin == "script"]
    own = [frame for frame in own if frame.path != "<string>"] or own  # generated code, unless all is `python -c`
    below = stack[: stack.index(own[0])] if own else stack
    libraries = [frame for frame in below if frame.origin == "library"]
    inside = libraries[:1] or [frame for frame in below if frame.origin == "python"][-1:]
    activities: set[str] = set()
    collective = ""
    for frame in stack:
        if frame.origin != "script" or frame.function not in loop:
            found = _activities_of(frame.path, frame.function)
            activities |= found
            collective = frame.function if "communication" in found else collective
    if any(frame.origin == "tensortap" and not _passes_on(frame) for frame in below):
        activities.add("tensortap")
    frames = tuple(frame.shortened() for frame in _without_comprehensions(own)[:_MOST_SCRIPT_FRAMES])
    return Summary(frames, inside[0].shortened() if inside else None, frozenset(activities), collective)


def _without_comprehensions(frames: Sequence[Frame]) -> list[Frame]:
    """Before Python 3.12 each has a frame of its own. Its line goes to the function that it is in."""
    kept: list[Frame] = []
    for frame in frames:
        if kept and kept[-1].function in _COMPREHENSIONS:
            kept[-1] = kept[-1]._replace(function=frame.function)
        else:
            kept.append(frame)
    return kept


class Dump(NamedTuple):
    """The stacks of a process, by thread. `fatal` names the signal that it died of; otherwise it held the GIL."""

    fatal: str
    stacks: dict[int, list[Frame]]


def parse_dump(text: str) -> Dump | None:
    """The dump at a fatal signal, or else that of a held GIL. The main thread is its last."""
    fatal = _FATAL.search(text)
    if fatal and _FATAL.search(text, fatal.end()):  # faulthandler has crashed on a thread that was running
        return Dump(fatal[1], {})
    start = fatal.end() if fatal else text.rfind(GIL_IS_HELD)
    if start < 0:
        return None
    stacks = {
        int(ident, 16): [Frame(path, int(line), function) for path, line, function in _FRAME.findall(lines)]
        for ident, lines in _THREAD.findall(text, start)
    }
    return Dump(fatal[1] if fatal else "", stacks) if stacks else None
