"""`weights=` gives what `from_pretrained` gives, or stops before launch."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from support import assert_matches, close, plain, run, state_of

import ddpfn

pytestmark = pytest.mark.filterwarnings("error:TrainState.create")
INDEX = "model.safetensors.index.json"
SIZES = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
EXPERTS = SIZES | {"num_key_value_heads": 2, "num_experts_per_tok": 2}


def gpt2(**options):
    return transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2, **options
    )


def from_folder(kind, folder, **options):
    with torch.device("meta"):
        blank = kind(transformers.AutoConfig.from_pretrained(folder, **options)).eval()
    return state_of(blank, weights=folder, init=blank._init_weights)


def assert_as_from_pretrained(kind, folder):
    assert_matches(from_folder(kind, folder), kind.from_pretrained(folder), 0)


@pytest.fixture
def shards(tmp_path):
    transformers.GPT2LMHeadModel(gpt2()).save_pretrained(tmp_path, max_shard_size=1500)
    return sorted(tmp_path.glob("*.safetensors"))


def test_shards_with_tied_weights_and_a_stray_file(shards, tmp_path):
    stray = {"transformer.wte.weight": torch.ones(20, 8)}
    safetensors.torch.save_file(stray, tmp_path / "consolidated.safetensors")
    assert_as_from_pretrained(transformers.GPT2LMHeadModel, tmp_path)


def test_a_single_file_comes_before_an_index(shards, tmp_path):
    transformers.GPT2LMHeadModel(gpt2()).save_pretrained(tmp_path / "newer")
    (tmp_path / "newer/model.safetensors").rename(tmp_path / "model.safetensors")
    assert_as_from_pretrained(transformers.GPT2LMHeadModel, tmp_path)


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("number", [0, 1, -1])
def test_a_missing_shard_stops(shards, tmp_path, number, has_index):
    shards[number].unlink()
    if not has_index:
        (tmp_path / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=f"{shards[number].name} is missing"):
        from_folder(transformers.GPT2LMHeadModel, tmp_path)


def test_one_shard_by_itself_stops(shards):
    with pytest.raises(ValueError, match=r"is one shard of \d+. Give its folder"):
        state_of(transformers.GPT2LMHeadModel(gpt2()), weights=shards[0])


def test_a_shard_that_lacks_what_the_index_lists_stops(shards, tmp_path):
    safetensors.torch.save_file({}, shards[1])
    with pytest.raises(ValueError, match=f"the index .* lists .*, which {shards[1].name} lacks"):
        from_folder(transformers.GPT2LMHeadModel, tmp_path)
    (tmp_path / INDEX).write_text(json.dumps(["torn"]))
    with pytest.raises(ValueError, match="is no sound index"):
        from_folder(transformers.GPT2LMHeadModel, tmp_path)


@pytest.mark.parametrize("order", [1, -1])
def test_between_a_base_model_and_one_with_a_head(tmp_path, order):
    saved, loaded = (transformers.GPT2Model, transformers.GPT2LMHeadModel)[::order]
    saved(gpt2()).save_pretrained(tmp_path)
    assert_as_from_pretrained(loaded, tmp_path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Mixtral", {"num_local_experts": 11}),
        ("Qwen3Moe", {"num_experts": 11, "moe_intermediate_size": 4}),
    ],
)
def test_experts_are_fused_as_transformers_fuses_them(tmp_path, name, options):
    def loss(model, batch):
        return model(batch, labels=batch).loss

    kind = getattr(transformers, f"{name}ForCausalLM")
    kind(kind.config_class(**EXPERTS, **options)).save_pretrained(tmp_path, max_shard_size=3000)
    assert "experts.10." in (tmp_path / INDEX).read_text()
    assert_as_from_pretrained(kind, tmp_path)
    tokens, start = torch.randint(20, (5, 6)), ddpfn.with_state(from_folder(kind, tmp_path))
    step = ddpfn.compose(ddpfn.train_step(loss), start, ddpfn.with_sharded_sampler(tokens, 5))
    assert_matches(run(step, 2).state, plain(kind.from_pretrained(tmp_path), [tokens], loss), 1e-6)


def rewrite(folder, change):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file(change(weights), folder / "model.safetensors", {"format": "pt"})


def test_older_names(tmp_path):
    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda w: {k.replace("Norm.weight", "Norm.gamma"): w[k] + 1 for k in w})
    assert_as_from_pretrained(transformers.BertModel, tmp_path)


def test_a_model_that_is_wrapped_for_activation_checkpointing(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    (saved := transformers.GPT2Model(gpt2())).save_pretrained(tmp_path)
    model = transformers.GPT2Model(gpt2())
    model.h[0] = checkpoint_wrapper(model.h[0])
    close(state_of(model, weights=tmp_path).to_module().state_dict(), saved.state_dict(), 0)


def test_a_new_head_is_named(tmp_path):
    (base := transformers.GPT2Model(gpt2())).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda w: w | {"h.0.attn.bias": torch.ones(8, 8)})  # An obsolete buffer.
    with pytest.warns(UserWarning, match="lacks 'score.weight', whose values come from init"):
        state = from_folder(transformers.GPT2ForSequenceClassification, tmp_path)
    close(state.params["transformer.wte.weight"], base.wte.weight.detach(), 0)


def test_unused_and_missing_weights_together_stop_and_the_way_out_works(tmp_path):
    transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)).save_pretrained(tmp_path)
    kind = transformers.BertForSequenceClassification
    with pytest.raises(ValueError, match=r"has 'cls\..*and lacks .*'classifier.*save that model"):
        from_folder(kind, tmp_path)
    kind.from_pretrained(tmp_path).save_pretrained(tmp_path / "new")
    assert_as_from_pretrained(kind, tmp_path / "new")


def test_a_tie_that_the_files_do_not_have_stops(tmp_path):
    transformers.GPT2LMHeadModel(gpt2(tie_word_embeddings=False)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"ties 'lm_head\.weight' to .* other values"):
        from_folder(transformers.GPT2LMHeadModel, tmp_path, tie_word_embeddings=True)
    rewrite(tmp_path, lambda w: w | {"lm_head.weight": w["transformer.wte.weight"].clone()})
    from_folder(transformers.GPT2LMHeadModel, tmp_path, tie_word_embeddings=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_quantised_weights_stop(tmp_path, dtype):
    transformers.GPT2Model(gpt2()).save_pretrained(tmp_path)
    scale = {"wte.weight_scale": torch.tensor(1e-3)}
    rewrite(tmp_path, lambda w: w | scale | {"wte.weight": (w["wte.weight"] * 1e3).to(dtype)})
    with pytest.raises(ValueError, match=r"'wte\.weight' is quantised"):
        from_folder(transformers.GPT2Model, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["GPT2Model", "GPT2LMHeadModel"])
def test_a_published_model(kind):
    folder = transformers.utils.cached_file("distilbert/distilgpt2", "model.safetensors")
    transformers.utils.cached_file("distilbert/distilgpt2", "config.json")
    assert_as_from_pretrained(getattr(transformers, kind), folder.rpartition("/")[0])
