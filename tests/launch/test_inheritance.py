"""A real rank has what constructors and set-up code left in the caller, or the run says not."""

import cmath
import gc
import importlib.util
import sys
import textwrap

import pytest
import torch
from support import (
    asking,
    assert_matches,
    batches_of,
    mlp,
    plain,
    python,
    report,
    rows,
    run,
    script,
    sgd,
    training,
)
from torch import nn
from torch.nn import functional as F

import ddpfn

pytestmark = pytest.mark.filterwarnings("error:run_distributed")


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module of the user's, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def make(name, text):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name)

    yield make
    for name in names:
        del sys.modules[name]


SETTINGS = """
    import threading
    import numpy as np

    class Config:
        depth = 1
        def __init__(self):
            self.scale, self.lock, self.inner = 1, threading.Lock(), Inner()

    class Inner:
        __slots__ = ("size",)

    class Layer:
        width, table = 1, {}
        def __init__(self, name):
            global LAST
            LAST, self.table[name] = name, self.width
        def method(self):
            return "old"

    config, UNSET, LAST, LATE, LEVEL = Config(), object(), None, None, 1
    rng, OPTIONS = np.random.default_rng(), {'a': 1}

    def set_level(level):
        global LEVEL
        LEVEL = level

    def defaults(options=OPTIONS, b=UNSET):
        return options['a'], len(OPTIONS), b is UNSET
"""
READER = """
    import settings
    from settings import config

    def look():
        import far
        settings.set_level(settings.LEVEL)
        return [
            config.scale, config.depth, config.inner.size, config is settings.config,
            settings.Layer.width, settings.Layer.table, settings.Layer.method(None),
            settings.LAST, settings.LATE.scale, settings.LEVEL, settings.defaults(), far.VALUE,
            settings.rng.bit_generator.state["state"],
        ]
"""


def test_objects_class_attributes_patches_and_registries(module):
    settings, far = module("settings", SETTINGS), module("far", "VALUE = 1")
    reader = module("reader", READER)
    settings.config.scale, settings.Config.depth, settings.config.inner.size = 0.1, 2, 3
    settings.Layer.width, settings.Layer.method = 4, lambda self: "new"
    settings.Layer("built")
    settings.LATE = type("Late", (), {"scale": 5})()
    settings.set_level(6)
    settings.OPTIONS["a"], far.VALUE = 7, 8
    expected = reader.look()
    assert expected[:3] == [0.1, 2, 3] and asking(reader.look) == [expected] * 2


ANNEALED = """
    import math as ops
    import dataclasses, threading, time, types

    HEAT, BEST, AUTO = 1, 0, object()

    def cool():
        global HEAT
        HEAT /= 2

    def best():
        return BEST

    def improver():
        def improve():
            global BEST
            BEST += 1
            return BEST
        return improve

    def times(factor):
        return lambda: HEAT * factor

    def chooser(mode=AUTO):
        return lambda: mode is AUTO

    def choose(mode=AUTO):
        return mode is AUTO

    def root():
        return str(ops.sqrt(4))

    def counted(fn):
        lock, calls = threading.Lock(), 0
        def wrapper():
            nonlocal calls
            with lock:
                calls += 1
            return fn()
        return wrapper

    one = counted(lambda: 1)

    class Schedule:
        def __init__(self):
            self.weight = 1
        def advance(self):
            self.weight /= 2

    schedule, config = Schedule(), Schedule()
    config.scaled, options = times(1), types.SimpleNamespace(heat=lambda: HEAT)

    def current():
        return schedule.weight

    def weigher():
        return lambda: schedule.weight

    def timed(fn):
        since = time.time()
        return lambda self: since and fn(self)

    class Timed:
        @timed
        def heat(self):
            return HEAT

    @dataclasses.dataclass
    class Record:
        rate: int = 1

    TABLE, RECORD = {"rate": 1}, Record()

    def rate():
        return TABLE["rate"] * RECORD.rate
"""


def test_functions_that_have_no_name_have_what_set_up_left(module):
    annealed = module("annealed", ANNEALED)
    annealed.HEAT, annealed.config.scaled, annealed.ops = 8, annealed.times(3), cmath
    chooser, improve, _ = annealed.chooser(), annealed.improver(), annealed.one()

    def look():
        heats = annealed.options.heat(), annealed.config.scaled()
        return [*heats, chooser(), annealed.choose(), improve(), annealed.root(), annealed.one()]

    assert asking(look) == [look()] * 2 == [[8, 24, True, True, 1, "(2+0j)", 1]] * 2


@pytest.mark.parametrize("case", ["named", "step", "closure", "held object", "module's object"])
def test_a_change_to_one_of_a_ranks_two_copies_is_told(module, case):
    annealed = module("annealed", ANNEALED)
    heat, improve, schedule = annealed.times(2), annealed.improver(), annealed.schedule
    weigher = annealed.weigher()
    look, name = {
        "named": (lambda: [annealed.cool(), heat()], "HEAT"),
        "step": (lambda: [setattr(annealed, "HEAT", 3), heat()], "HEAT"),
        "closure": (lambda: [improve(), annealed.best()], "BEST"),
        "held object": (lambda: [schedule.advance(), annealed.current()], "schedule"),
        "module's object": (lambda: [annealed.schedule.advance(), weigher()], "schedule"),
    }[case]
    with pytest.warns(UserWarning, match=rf"two copies of annealed\.{name},.*dict or dataclass"):
        asking(look)


def test_a_change_that_reaches_all_its_readers_is_not_told(module):
    annealed = module("annealed", ANNEALED)
    schedule, table, record = annealed.schedule, annealed.TABLE, annealed.RECORD
    weigher = annealed.weigher()

    def look():
        schedule.advance()
        annealed.cool()
        table["rate"], record.rate = 2, 3
        return [weigher(), annealed.Timed().heat(), annealed.rate()]

    assert asking(look) == [look()] * 2 == [[0.5, 0.5, 6]] * 2


def test_closures_share_a_variable_that_one_of_them_assigns():
    weight = 1.0

    def warm_up():
        nonlocal weight
        weight *= 2

    def loss(model, batch):
        return weight * F.mse_loss(model(batch[0]), batch[1])

    def step(state, batch):
        warm_up()
        return ddpfn.train_step(loss)(state, batch)

    model, data = mlp(), rows(7)
    state = ddpfn.TrainState.create(model, sgd(model.parameters()))
    job = ddpfn.compose(step, ddpfn.with_state(state), ddpfn.with_sharded_sampler(data, 4))
    result = run(job, 2)
    expected = plain(model, batches_of(data, 4), lambda *both: warm_up() or loss(*both))
    assert_matches(result.state, expected)


PATCHING = """
    import functools, torch, ddpfn
    from torch import nn

    seen = []

    def patch(self, x):
        seen.append("method")
        return x

    nn.Tanh.forward = patch
    hook = functools.partial(lambda name, *_: seen.append(name), "hook")
    nn.modules.module.register_module_forward_hook(hook)

    def step(state, batch):
        nn.Tanh()(batch)
        return state, {"seen": ddpfn.Gather([seen])}

    job = ddpfn.compose(step, ddpfn.with_sharded_sampler(torch.zeros(2), 2))
    print(ddpfn.run_distributed(job, 2, device="cpu", progress=False).metrics["seen"])
"""


def test_a_scripts_patches_and_hooks_share_its_globals_with_its_step(tmp_path):
    assert python(script(tmp_path, PATCHING)).strip() == str([["method", "hook"]] * 2)


def test_a_closure_from_a_module_that_was_loaded_by_its_path(tmp_path, monkeypatch):
    path = script(tmp_path, "import math\nSIDE = 9\ndef make(): return lambda: math.sqrt(SIDE)")
    spec = importlib.util.spec_from_file_location("by_path", path)
    monkeypatch.setitem(sys.modules, "by_path", loaded := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(loaded)
    assert asking(loaded.make()) == [3, 3]


def test_what_cannot_be_sent_is_told_with_the_way_out(module):
    files = module("files", "LOG = None\ndef is_open(): return LOG is not None")
    told = pytest.warns(UserWarning, match=r"files\.LOG was changed.*with_state\(function\)")
    with open(files.__file__, "a") as files.LOG, told:
        asking(files.is_open)


def test_an_error_for_something_missing_points_to_with_state(monkeypatch):
    monkeypatch.setattr(sys, "registered", 1, raising=False)
    with pytest.raises(AttributeError) as caught:
        asking(lambda: sys.registered)
    assert "with_state(function)" in report(caught.value)


def test_patches_and_global_hooks_in_torch(monkeypatch):
    model, data = mlp(nn.ReLU()), rows(7)
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.sin())
    monkeypatch.setattr(F, "relu", lambda x, inplace=False: x.abs())
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out * 0.9):
        assert_matches(run(training(model, data, 4), 1).state, plain(model, batches_of(data, 4)))


def test_switches_of_the_interpreter_and_of_attention():
    def look():
        return sys.getrecursionlimit(), torch.backends.cuda.flash_sdp_enabled()

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(4321)
    try:
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            assert asking(look) == [(4321, False)] * 2
    finally:
        sys.setrecursionlimit(limit)


TINY = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}
TEXT = {**TINY, "vocab_size": 20, "num_key_value_heads": 2}


def test_hugging_face_models_keep_what_their_constructors_and_the_user_registered(monkeypatch):
    """One launch for them all, since each rank takes seconds to import transformers."""
    import peft
    import transformers as hf
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def damped(*args, **kwargs):
        return sdpa_attention_forward(*args, **kwargs)[0] / 2, None

    class Subclass(hf.LlamaModel):
        pass

    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "damped", damped)
    vision = hf.CLIPVisionConfig(**TINY, image_size=4, patch_size=4)
    llava = hf.LlavaConfig(
        vision_config=vision,
        text_config=hf.LlamaConfig(**TEXT),
        image_token_index=19,
        image_seq_length=1,
    )
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    models = nn.ModuleList(
        [
            Subclass(hf.LlamaConfig(**TEXT, attn_implementation="damped")),
            hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, router_aux_loss_coef=1.0)),
            hf.LlavaForConditionalGeneration(llava),
            peft.get_peft_model(hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), lora),
        ]
    )

    def loss(models, batch):
        ids, pixels = batch
        return (
            models[0](ids, output_hidden_states=True).hidden_states[1].square().mean()
            + models[1](ids, labels=ids, output_router_logits=True).loss
            + models[2](ids, pixels, labels=ids).loss
            + models[3](ids, labels=ids).loss
        )

    ids = torch.randint(19, (5, 6)).index_fill(1, torch.tensor([1]), 19)
    data = torch.utils.data.TensorDataset(ids, torch.randn(5, 3, 4, 4))
    result = run(training(models, data, 3, loss=loss), 1)
    assert_matches(result.state, plain(models, batches_of(data, 3), loss), 1e-5)


@pytest.mark.vision
def test_a_timm_model_and_timms_own_switches():
    import timm

    def loss(model, batch):
        return model(batch[0]).square().mean()

    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=2, **sizes).double()
    data = torch.utils.data.TensorDataset(torch.randn(7, 3, 8, 8, dtype=torch.float64))
    result = run(training(model, data, 4, ddpfn.with_no_sync(2), loss=loss), 2)
    assert_matches(result.state, plain(model, batches_of(data, 4), loss))
    with timm.layers.set_layer_config(exportable=True):
        assert asking(lambda: timm.layers.use_fused_attn()) == [False, False]


def test_the_server_keeps_a_library_and_nothing_of_a_rank_or_of_the_user(tmp_path, monkeypatch):
    import torchmetrics

    (tmp_path / "users_module.py").write_text("def look(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    import users_module

    def look(metric=torchmetrics.MeanMetric):
        marked, vars(metric)["__init__"].mark = hasattr(metric.__init__, "mark"), True
        # Only what the server has imported is frozen, and so hidden from the collector.
        kept = not any(one is metric for one in gc.get_objects())
        return kept, marked

    assert [asking(look) for _ in range(2)] == [[(True, False)] * 2] * 2
    for text in ("first", "second, and longer"):
        (tmp_path / "users_module.py").write_text(f"def look(): return {text!r}")
        assert asking(users_module.look) == [text] * 2


def test_the_server_keeps_what_only_the_top_of_a_users_module_imports():
    def look():
        return any(one is sys.modules["pytest"] for one in gc.get_objects())

    assert asking(lambda helper=asking: look()) == [False] * 2


def test_a_global_dict_that_its_module_also_keeps_elsewhere_is_one_dict(module):
    source = """
        table = {"scale": 1.0}

        class Reader:
            def __init__(self, table):
                self.table = table

        def by_default(table=table):
            return table["scale"]

        reader = Reader(table)

        def by_attribute():
            return reader.table["scale"]
    """
    kept = module("kept", source)

    def look():
        kept.table["scale"] = 0.5
        return [kept.by_default(), kept.by_attribute()]

    assert asking(look) == [[0.5, 0.5]] * 2
