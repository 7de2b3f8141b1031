"""The `.loss` of Hugging Face models, unchanged, against plain PyTorch."""

import pytest
import torch
from support import assert_matches, close, plain, run, training
from torch.utils.data import DataLoader, StackDataset

import ddpfn
from ddpfn.testing import simulate

pytestmark = pytest.mark.filterwarnings("error::ddpfn.SplitWarning")
TINY = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
TEXT = {**TINY, "vocab_size": 20}
LLAMA = {**TEXT, "num_key_value_heads": 2}
LENGTHS = torch.tensor([7, 2, 5, 3, 7, 2, 6, 4, 3, 7, 2])
MASK = torch.arange(7) < LENGTHS[:, None]


def text(labels="ids"):
    ids = torch.randint(3, 19, MASK.shape)
    chosen = {"ids": ids, "tags": ids % 2}[labels].masked_fill(~MASK, -100)
    return {"input_ids": ids, "attention_mask": MASK.long(), "labels": chosen}


def masked(hf):
    columns = text()
    columns["labels"][1:3] = -100  # Rows in which nothing was masked.
    return hf.BertForMaskedLM(hf.BertConfig(**TEXT)), columns


def spans(hf):
    columns = text()
    del columns["labels"]
    # A position past the end is how an answer outside the window is marked.
    columns |= {"start_positions": LENGTHS % 9, "end_positions": LENGTHS * 2}
    return hf.BertForQuestionAnswering(hf.BertConfig(**TEXT)), columns


def pretraining(hf):
    columns = text() | {"next_sentence_label": LENGTHS % 2}
    return hf.BertForPreTraining(hf.BertConfig(**TEXT)), columns


def t5(hf):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=20, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config), text()


def whisper(hf):
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    config = hf.WhisperConfig(
        **{f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sides.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        **{"vocab_size": 20, "d_model": 8, "num_mel_bins": 4, "max_source_positions": 5},
        decoder_start_token_id=1,
    )
    columns = {"input_features": torch.randn(11, 4, 10), "labels": text()["labels"]}
    return hf.WhisperForConditionalGeneration(config), columns


def wav2vec2(hf, reduction):
    config = hf.Wav2Vec2Config(
        **TEXT,
        **{"conv_dim": [4], "conv_stride": [2], "conv_kernel": [3], "num_conv_pos_embeddings": 4},
        num_conv_pos_embedding_groups=2,
        ctc_loss_reduction=reduction,
    )
    # A summed loss has large gradients, whose float32 rounding would hide a small fault.
    columns = {"input_values": torch.randn(11, 40).double() / 9, "labels": text()["labels"]}
    return hf.Wav2Vec2ForCTC(config).double(), columns


def llava(hf):
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**TINY, image_size=4, patch_size=4),
        text_config=hf.LlamaConfig(**LLAMA),
        image_token_index=19,
        image_seq_length=1,
    )
    columns = text() | {"pixel_values": torch.randn(11, 3, 4, 4)}
    columns["input_ids"][:, 0] = 19
    return hf.LlavaForConditionalGeneration(config), columns


MODELS = {
    "causal": lambda hf: (hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)), text()),
    "masked": masked,
    "sequence to sequence": t5,
    "tokens": lambda hf: (hf.BertForTokenClassification(hf.BertConfig(**TEXT)), text("tags")),
    "spans": spans,
    "two heads": pretraining,
    "speech": whisper,
    "ctc, summed": lambda hf: wav2vec2(hf, "sum"),
    "ctc, averaged": lambda hf: wav2vec2(hf, "mean"),
    "vision and language": llava,
}


def own_loss(model, batch):
    return model(**batch).loss


def slow(params):
    return torch.optim.SGD(params, lr=0.01)


@pytest.mark.parametrize("name", MODELS)
def test_a_models_own_loss_is_exact(name):
    import transformers

    model, columns = MODELS[name](transformers)
    data, losses = StackDataset(**columns), []
    expected = plain(model.eval(), DataLoader(data, 6), own_loss, slow, losses=losses)
    for world, micro in [(2, 1), (3, 2)]:
        step = training(model, data, 6, ddpfn.with_no_sync(micro), loss=own_loss, optimizer=slow)
        result = simulate(step, world)
        # These models compute their losses in float32, whatever their weights are.
        assert_matches(result.state, expected, 1e-6)
        close([row["loss"] for row in result.history], losses, 1e-5 * max(losses))
    assert simulate(training(model.train(), data, 6, loss=own_loss), 2).state.step == 2


def mixtral(hf):
    # The default kernel of the experts has no float64, and rounding could change a route.
    config = hf.MixtralConfig(**LLAMA, output_router_logits=True, experts_implementation="eager")
    return hf.MixtralForCausalLM(config).double(), text()


def clip(hf):
    vision = {**TINY, "image_size": 4, "patch_size": 2}
    config = hf.CLIPConfig(
        text_config={**TEXT, "eos_token_id": 2}, vision_config=vision, projection_dim=6
    )
    columns = text() | {"pixel_values": torch.randn(11, 3, 4, 4).double()}
    del columns["labels"]
    return hf.CLIPModel(config).double(), columns


@pytest.mark.parametrize(
    ("make", "options", "split"),
    [
        (mixtral, {}, "lm_head, model"),
        (
            clip,
            {"return_loss": True},
            "text_model, text_projection, vision_model, visual_projection",
        ),
    ],
    ids=["a router's balance", "CLIP"],
)
def test_a_models_own_loss_across_rows_is_exact(make, options, split, capsys):
    import transformers

    def loss(model, batch):
        return model(**batch, **options).loss

    model, columns = make(transformers)
    expected = plain(model, DataLoader(data := StackDataset(**columns), 6), loss, slow)
    for world, micro in [(2, 1), (3, 2)]:
        step = training(model, data, 6, ddpfn.with_no_sync(micro), loss=loss, optimizer=slow)
        assert_matches(run(step, world, progress=True).state, expected, 1e-7)
        assert f"split only the calls of {split}." in capsys.readouterr().err
