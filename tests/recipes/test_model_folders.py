"""A folder that `save` wrote opens as the model that was saved, whatever it held before."""

import functools

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, load_model
from support import assert_same_bits, classes, tower
from torch import nn

from lean_trainer import Trainer
from lean_trainer.callbacks import SaveCheckpoints

IDS = torch.arange(12).view(2, 6)
OWN_FILES = ("notes.txt", "model.bin", "my_model.safetensors", "tokenizer.json")
load = transformers.AutoModelForCausalLM.from_pretrained


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, initializer_range=0.3, **sizes))


def adapter(base):
    return peft.get_peft_model(load(base), peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))


def made(kind, base):
    if kind == "adapter":
        return adapter(base)
    model = llama()
    if kind == "sharded":
        model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size="2KB")
    if kind == "pickled":
        model.save_pretrained = lambda place: (
            model.config.save_pretrained(place),
            torch.save(model.state_dict(), f"{place}/pytorch_model.bin"),
        )
    return model


def assert_opens_as(folder, model):
    torch.testing.assert_close(load(folder)(IDS).logits, model.eval()(IDS).logits)


@pytest.mark.filterwarnings("ignore:.*a model of another kind")
@pytest.mark.parametrize("second", ["single", "sharded", "pickled", "adapter"])
@pytest.mark.parametrize("first", ["single", "sharded", "pickled", "adapter"])
def test_one_kind_of_model_is_saved_over_another(tmp_path, first, second):
    llama().save_pretrained(base := tmp_path / "base")
    Trainer(old := made(first, base)).save(folder := tmp_path / "out")
    for name in OWN_FILES:
        (folder / name).write_text("mine")
    Trainer(new := made(second, base)).save(folder)
    assert_opens_as(folder, new)
    assert [(folder / name).read_text() for name in OWN_FILES] == ["mine"] * len(OWN_FILES)
    same_format = first == second or {first, second} == {"single", "sharded"}
    assert (folder / "earlier-1").exists() != same_format
    if not same_format and "adapter" in (first, second):
        assert_opens_as(folder / "earlier-1", old)


def test_an_adapter_saved_into_the_folder_of_its_base_leaves_the_base(tmp_path):
    llama().save_pretrained(tmp_path)
    Trainer(model := adapter(tmp_path)).save(tmp_path)
    assert_opens_as(tmp_path, model)


def test_a_config_of_the_users_own_stays(tmp_path):
    llama().save_pretrained(base := tmp_path / "base")
    Trainer(tower(1)).save(tmp_path)
    (tmp_path / "config.json").write_text('{"width": 16}')
    with pytest.warns(UserWarning, match="another kind. It is now in .*earlier-1"):
        Trainer(adapter(base)).save(tmp_path)
    assert [path.name for path in (tmp_path / "earlier-1").iterdir()] == ["model.safetensors"]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.other = nn.Linear(4, 4), nn.Linear(4, 4)
        self.again = self.first
        self.other.weight = self.first.weight
        self.register_buffer("a_row", self.first.weight.detach()[1])
        self.register_buffer("empty", torch.zeros(0))


def test_tied_weights_shared_modules_and_views_open_with_load_model(tmp_path):
    Trainer(model := Tied()).save(tmp_path)
    load_model(loaded := Tied(), tmp_path / "model.safetensors")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_slices_of_one_flat_buffer_are_all_saved(tmp_path):
    model, flat = nn.Linear(2, 2), torch.randn(6)
    model.weight.data, model.bias.data = flat[:4].view(2, 2), flat[4:]
    Trainer(model).save(tmp_path)
    load_model(loaded := nn.Linear(2, 2), tmp_path / "model.safetensors")
    assert_same_bits(loaded, model)


class Noting(nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_state_that_is_no_tensor_is_saved_beside_the_weights(tmp_path):
    model, loaded = Noting(2, 2), Noting(2, 2)
    model.note = {"seen": 7}
    Trainer(model).save(tmp_path)
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors") | torch.load(tmp_path / "extra_state.pt"))
    assert loaded.note == {"seen": 7}
    model.note = lambda: 7
    with pytest.warns(UserWarning, match="lacks _extra_state"):
        Trainer(model).save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize("size", [6, 200_000])
@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3fn", "float8_e8m0fnu"])
def test_a_float8_buffer_is_saved_and_resumed(tmp_path, name, size):
    def build():
        model = tower(1)
        model.register_buffer("scales", torch.ones(size).to(getattr(torch, name)))
        return model

    class Writing(Trainer):
        def on_step_end(self):
            self.model.scales.copy_(torch.full((size,), 2.0**self.state.step))

    trainer = Writing(build(), callbacks=[SaveCheckpoints(tmp_path / "run")])
    trainer.fit(classes(4), steps=2)
    trainer.save(tmp_path)
    load_model(loaded := build(), tmp_path / "model.safetensors")
    Trainer(resumed := build()).fit(classes(4), steps=3, resume=tmp_path / "run")
    for model in (loaded, resumed):
        assert (model.scales.dtype, model.scales.float().unique().tolist()) == (getattr(torch, name), [4.0])
