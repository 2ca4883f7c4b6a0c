"""Random models with a vocabulary of ten words. They end often and are right by luck, so every reward varies."""

import atexit
import json
import multiprocessing
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import yaml
from lightning import Callback
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from crt_lightning.base.ranks import rank
from crt_lightning.callbacks import RewardCallback
from crt_lightning.cli import main
from crt_lightning.core.measure import ACCURACY
from crt_lightning.core.problem import Problem
from crt_lightning.data import ProblemDataModule
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.grading import MathGrader, ReferenceVote, Verdict
from crt_lightning.rollouts import Response, Rollouts
from crt_lightning.run.config import as_config
from crt_lightning.sampling import SamplingSettings, TorchSampler
from crt_lightning.settings.run import DataSettings, ModelSettings, RunSettings, TrainerSettings
from crt_lightning.training.configured import parse

TESTS = Path(__file__).parent
WORDS = ["<s>", "</s>", "<|turn|>", "<unk>", "1", "2", "3", "so", "<think>", "</think>"]
BOS, EOS, SECOND_EOS = 0, 1, 2
TEMPLATE = "{{ bos_token }}{% for message in messages %} {{ message.content }}{% endfor %} so"
ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "smollm3": {"no_rope_layers": [1, 0]},  # the code names it nowhere, and one of its layers has no rotary tables
    "mistral": {"sliding_window": None},
    "windowed mistral": {"model_type": "mistral", "sliding_window": 4},
    "gpt2": {"resid_pdrop": 0.5},
}
_PRELOADED = [
    "crt_lightning.training.configured",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
]


def tokenizer(template=TEMPLATE):
    """It adds a BOS of its own, as R1-Distill's does, and pads with its end token."""
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def byte_tokenizer(template):
    """For Qwen models, whose tokenizer Transformers always rebuilds as byte-level BPE."""
    pieces = [*WORDS[:3], *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    backend.add_tokens(["<think>", "</think>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def model(kind="llama", seed=0, **changes):
    shape = {"vocab_size": len(WORDS), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind != "gpt2":
        shape |= {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
    tokens = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None, "max_position_embeddings": 256}
    settings = shape | tokens | {"initializer_range": 0.1, "tie_word_embeddings": True} | ARCHITECTURES[kind] | changes
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**{"model_type": kind} | settings)).eval()


def save(folder, toy=None, words=None):
    (toy or model()).save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return folder


def save_thinker(folder):
    """Its prompt opens a thought, and each tag is one token."""
    words = tokenizer(TEMPLATE + " <think>")
    words.add_tokens(["<think>", "</think>"])
    return save(folder, words=words)


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_config(folder):
    """Six steps of five problems: three to an epoch, with the switch after the third."""
    numbers = [f"{a} {b} {c}" for a in "123" for b in "123" for c in "123"]
    rows = [{"question": "so " * (i % 4) + text, "answer": text[0]} for i, text in enumerate(numbers)]
    config = {
        "model": {
            "name": str(save(folder / "model")),
            "group_size": 4,
            "compute_dtype": "float32",
            "sampling": {"max_tokens": 12, "temperature": 0.8},
            "optimizer": {"lr": 1e-3},
            "update": {"token_budget": 64},
            "grader": {"init_args": {"answer_format": "last_number", "allow_unclosed_reasoning": True}},
        },
        "data": {
            "train_files": [str(write_rows(folder / "train.jsonl", rows[:17]))],
            "val_files": [str(write_rows(folder / "val.jsonl", rows[17:]))],
            "batch_size": 5,
            "guard_fraction": 0,
            "system_prompt": None,
            "user_prompt": "{question}",
        },
        "trainer": {"accelerator": "cpu", "max_steps": 6, "callbacks": crt(window=2, at_latest=3)},
        "checkpoints": {"every_n_steps": 1, "keep": None},
        "export": {"dtype": "float32"},
    }
    (folder / "toy.yaml").write_text(yaml.safe_dump(config))
    return folder / "toy.yaml"


def entry(name, **arguments):
    return {"class_path": name if "." in name else f"crt_lightning.callbacks.{name}", "init_args": arguments}


def crt(**switch):
    return [entry("RectificationController"), entry("StageSwitch", **switch), entry("FreezeLengthStats")]


def config(*args):
    """What these flags come to, as a config file would give it."""
    return as_config(parse(list(map(str, args)))[0])


def callbacks(*entries):
    return f"--trainer.callbacks={json.dumps(entries)}"


def start(*args, launcher=(), env=None):
    """The real command, in a process group of its own."""
    return start_script(*launcher, "-m", "crt_lightning", *args, env=env)


def start_script(*args, env=None):
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        env=_environment(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, deadline=600):
    """The exit status and the output. A hang fails the test and leaves no process behind."""
    try:
        output = process.communicate(timeout=deadline)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError(f"still running after {deadline} s:\n{process.communicate()[0]}") from None
    return process.returncode, output


def run_forked(*args, ranks=1, env=None, deadline=600):
    """As `finish(start(...))`, without the seconds that each process spends on imports.

    With `ranks` they all start here, as under a cluster's launcher. A fork skips Python's own start and exit, so a
    test of how the command launches or ends needs `start`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks), "NODE_RANK": "0"}
    places = [group | {"LOCAL_RANK": str(place)} for place in range(ranks)] if ranks > 1 else [{}]
    with NamedTemporaryFile("r") as log:
        command = list(map(str, args))
        forks = [context.Process(target=_become, args=(command, _environment(env) | each, log.name)) for each in places]
        for fork in forks:
            fork.start()
        end = time.monotonic() + deadline
        for fork in forks:
            fork.join(max(end - time.monotonic(), 0))
        hung = [fork for fork in forks if fork.is_alive()]
        for fork in hung:
            os.killpg(fork.pid, signal.SIGKILL)
        output = log.read()
    assert not hung, f"still running after {deadline} s:\n{output}"
    return next((fork.exitcode for fork in forks if fork.exitcode), 0), output


def _become(command, environment, log):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    with Path(log).open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv[1:] = command
    runpy.run_module("crt_lightning", run_name="__main__", alter_sys=True)


def _environment(changes):
    path = os.pathsep.join(filter(None, [str(TESTS), str(TESTS / "vllm_engine"), os.environ.get("PYTHONPATH")]))
    return clean_environment | {"PYTHONPATH": path, "XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]} | (changes or {})


def free_port():
    """A port that the kernel gives to nobody else, however long its server takes to start.

    It stays bound here without listening. A server that sets SO_REUSEADDR, as vLLM's and torch's do, can bind it too.
    """
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


@contextmanager
def http_server(answer):
    """A local server's address. `answer` takes a request, with its JSON in `body`, and gives a status and JSON.

    Bytes are sent as they are. Any headers follow as pairs.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            status, reply, *headers = answer(self)
            with suppress(ConnectionError):  # the client has stopped waiting
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        do_POST = do_GET

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


# Taken before any run in this process sets its rank and port there.
clean_environment = os.environ | {"OMP_NUM_THREADS": "1"}


def blocks_of(page, language):
    """The code blocks of a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", (TESTS.parent / page).read_text(), re.DOTALL)


def metrics(run):
    """Each step's metrics, without those that depend on the clock or on what an earlier run left in the cache."""
    unstable = ("time/", "memory/", "reference/cached", "served_reference/cached")
    rows = read_rows(run / "metrics.jsonl")
    return [{name: value for name, value in row.items() if not name.startswith(unstable)} for row in rows]


def weights(run, step=6):
    return load_file(run / "exports" / f"step-{step}" / "model.safetensors")


def assert_same_run(run, expected):
    assert metrics(run) == metrics(expected)
    torch.testing.assert_close(weights(run), weights(expected), rtol=0, atol=0)
    assert (run / "summary.json").read_text() == (expected / "summary.json").read_text()


def assert_exports_as(checkpoint, expected, out):
    assert main(["export", str(checkpoint), f"--out={out}", "--dtype=float32"]) == 0
    torch.testing.assert_close(load_file(out / "model.safetensors"), expected, rtol=0, atol=0)


def job(words=None, grader=None, **data):
    """The part of a trainer's job that the data module and the methods read."""
    model = ModelSettings("toy", sampling=SamplingSettings(4096, 0.6, 1.0), grader=grader)
    sized = {"batch_size": 1} | data
    settings = RunSettings(model=model, data=DataSettings(**sized), trainer=TrainerSettings(max_steps=-1))
    source = SimpleNamespace(name="toy", tokenizer=words, context_length=None)
    return SimpleNamespace(
        settings=settings, source=source, prompts=PromptFormat.of(settings.production), measure=ACCURACY, regrade=False
    )


def loaded(words=None, grader=None, **arguments):
    """A data module that is set up, with no model behind it."""
    data = ProblemDataModule(**{"batch_size": 1, "val_size": 0, "system_prompt": None} | arguments)
    with closing(grader or MathGrader(workers=1)) as grader:
        data.trainer = SimpleNamespace(job=job(words or tokenizer(), grader, **vars(data.settings)), global_step=0)
        data.setup("fit")
    return data


def epoch(data, number=0):
    batches = data.train_dataloader()
    return [batches.batch(number * len(batches) + step) for step in range(len(batches))]


def rollouts(lengths, correct, ids=None):
    """A batch with these lengths and verdicts, [problems][samples]."""
    problems = [Problem(str(id), "toy", "", "1", "", [BOS]) for id in ids or range(len(lengths))]
    responses = [
        [
            Response(torch.zeros(n).long(), torch.zeros(n), "", False, Verdict.CORRECT if right else Verdict.WRONG)
            for n, right in zip(*group, strict=True)
        ]
        for group in zip(lengths, correct, strict=True)
    ]
    return Rollouts(problems, responses)


class Constant(RewardCallback):
    def __init__(self, value: float = 0.1):
        self.value = value

    def rewards(self, batch):
        return torch.full(batch.lengths.shape, self.value)


class Brevity(RewardCallback):
    def rewards(self, batch):
        return -batch.lengths


class Distinct(RewardCallback):
    """Reads the reference too, and always gives a gradient."""

    def rewards(self, batch):
        return torch.arange(batch.reference.lengths.numel()).float().view_as(batch.lengths)


class Sparse(RewardCallback):
    """Some steps have no signal. The rest have three responses to train on, so one of two ranks runs a spare pass.

    Later ranks give the opposite rewards, which must count for nothing.
    """

    def rewards(self, batch):
        sign = -1 if rank() else 1
        return sign * torch.tensor([[2.0, 0.0, -1.0, -1.0]]) * (int(batch.lengths.sum()) % 2)


class Spy(Callback):
    """Keeps each step's batch, and the module, where a test in the same process can read them."""

    def on_train_start(self, trainer, pl_module):
        Spy.batches, Spy.module, Spy.optimizer = [], pl_module, trainer.optimizers[0]

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        Spy.batches.append(batch)


class PoisonGradient(Callback):
    def on_after_backward(self, trainer, pl_module):
        gradient = next(pl_module.parameters()).grad
        is_sharded = hasattr(gradient, "to_local")  # on one rank, only after the last pass
        if trainer.global_step == 1 and trainer.global_rank == trainer.world_size - 1 and is_sharded:
            gradient.to_local().fill_(torch.nan)


class Fault(Callback):
    """In the third step, meets the fault that $FAULT names, on the rank that $FAULTY_RANK does."""

    def on_after_backward(self, trainer, pl_module):
        is_due = (trainer.global_step, trainer.global_rank) == (2, int(os.environ.get("FAULTY_RANK", 0)))
        fault = os.environ.get("FAULT") if is_due else None
        if fault == "disk":
            Path("/dev/full").write_text("so")
        if fault == "memory":
            torch.empty(2**55)
        if fault == "interrupt":
            raise KeyboardInterrupt

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self._meet("start", trainer, 2)

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self._meet("end", trainer, 2)

    def _meet(self, hook, trainer, steps_done):
        is_due = (trainer.global_step, trainer.global_rank) == (steps_done, int(os.environ.get("FAULTY_RANK", 0)))
        fault = os.environ.get("FAULT") if is_due else None
        if fault == f"disk at {hook}":
            Path("/dev/full").write_text("so")
        if fault == f"freeze at {hook}":
            os.kill(os.getpid(), signal.SIGSTOP)
        if fault == f"die at {hook}":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == f"hang at {hook}":
            threading.Event().wait()


class NeverCloses(TorchSampler):
    """As a vLLM engine under NCCL, once a rank is missing: closing it waits for ever, and so does Python's exit."""

    def start(self, model, dtype, device):
        super().start(model, dtype, device)
        atexit.register(self.close)

    def close(self):
        threading.Event().wait()


class Signal(Callback):
    """Sends the signal that $SIGNAL names, such as "SIGTERM 2", to the last rank in the middle of that step."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        name, _, step = os.environ.get("SIGNAL", "").partition(" ")
        if step == str(trainer.global_step + 1) and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), getattr(signal, name))

    def on_save_checkpoint(self, trainer, pl_module, checkpoint):
        """In the step that $KILL_WHILE_SAVING names, dies when the shards are written and meta.pt is not."""
        if os.environ.get("KILL_WHILE_SAVING") == str(trainer.global_step):
            save = torch.save
            torch.save = lambda contents, to, **how: (
                os.kill(os.getpid(), signal.SIGKILL) if str(to).endswith("meta.pt") else save(contents, to, **how)
            )


class Vote(ReferenceVote):
    """One that can read the toy's answers."""

    def __init__(self):
        super().__init__(MathGrader("last_number", allow_unclosed_reasoning=True), votes=3, temperature=0.1)
