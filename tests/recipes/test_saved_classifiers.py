"""A recipe's classifier predicts in transformers' pipeline what it did in training."""

import json
import re
from pathlib import Path

import pytest
import torch
from commands import command_fixture  # noqa: F401

from lean_trainer import builders

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")

WORDS = ["<pad>", "</s>", "<unk>", "red", "green", "blue"]
TEXTS = ["red", "green green blue", "blue red", "red </s> blue"]
SIZES = {"vocab_size": 6, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
T5 = {"vocab_size": 6, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
#: The class that was saved, and its config's arguments.
MODELS = {
    "BertModel": SIZES | {"intermediate_size": 8},
    "BertForSequenceClassification": SIZES | {"intermediate_size": 8, "num_labels": 1, "problem_type": "regression"},
    "RobertaForMaskedLM": SIZES | {"intermediate_size": 8},
    "DistilBertModel": SIZES | {"hidden_dim": 8},
    "T5ForConditionalGeneration": T5,
    "T5EncoderModel": T5,
    "UMT5ForConditionalGeneration": T5,
    "GPT2LMHeadModel": SIZES | {"bos_token_id": 1, "eos_token_id": 1},
    "LlamaForCausalLM": SIZES | {"intermediate_size": 8, "pad_token_id": 2},
}
RUN = ("run", "t5_classifier", "data.path=rows.csv", "data.validation=null", "output=out", "lr=0.05", "metrics=null")
SPY = "callbacks.1={_target_: mine.Spy}"


def save_tokenizer(folder, *, pads=True, ends=True):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if ends:
        words.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    marks = {"eos_token": "</s>"} | ({"pad_token": "<pad>"} if pads else {})
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=16, **marks).save_pretrained(folder)


def save_model(name, folder="base", **more):
    kind = getattr(transformers, name)
    (model := kind(kind.config_class(**MODELS.get(name, {}) | more))).save_pretrained(folder)
    return model.eval()


@pytest.fixture(autouse=True)
def _table(command):
    command.write("rows.csv", "text,label\n" + "".join(f"{t},{'abc'[n % 3]}\n" for n, t in enumerate(TEXTS * 2)))


def scores_of(model, folder):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    return model.eval()(**inputs).logits.softmax(1)


def assert_pipeline_gives(task, inputs, expected, names):
    pipeline = transformers.pipeline(task, "out/model")
    _, report = type(pipeline.model).from_pretrained("out/model", output_loading_info=True)
    assert not any(report.values())
    rows = [{each["label"]: each["score"] for each in row} for row in pipeline(inputs, top_k=len(names))]
    torch.testing.assert_close(torch.tensor([[row[name] for name in names] for row in rows]), expected)


@pytest.mark.parametrize("name", MODELS)
def test_a_text_classifier_opens_in_a_pipeline(command, name):
    save_model(name)
    save_tokenizer("base", pads="GPT2" not in name)
    command(*RUN, SPY, "model.name=base", "epochs=2")
    trained = scores_of(command.seen["trainer"].model, "out/model")
    assert trained.std(0).max() > 1e-4
    assert_pipeline_gives("text-classification", TEXTS, trained, "abc")
    torch.testing.assert_close(scores_of(builders.text_classifier("out/model"), "out/model"), trained)
    if "T5" in name:
        assert json.loads(Path("out/model/config.json").read_text())["num_decoder_layers"] == 1


def test_the_decoder_of_a_new_t5_classifier_starts_as_the_mean_of_the_encoders_states():
    save_model("T5ForConditionalGeneration")
    save_tokenizer("base")
    body, ids = builders.text_classifier("base", 3).classifier.transformer, torch.tensor([[3, 5, 4, 1], [4, 4, 3, 1]])
    output = body(ids, decoder_input_ids=ids)
    likeness = torch.cosine_similarity(output.last_hidden_state[:, -1], output.encoder_last_hidden_state.mean(1))
    assert likeness.min() > 0.99


def test_a_decoder_finds_the_end_of_a_text_that_another_tokenizer_has_padded(command):
    save_model("LlamaForCausalLM")
    save_tokenizer("words")
    command(*RUN, SPY, "model.name=base", "data.tokenizer=words", "epochs=1")
    assert_pipeline_gives("text-classification", TEXTS, scores_of(command.seen["trainer"].model, "words"), "abc")


@pytest.mark.parametrize("family", ["Bert", "T5"])
def test_a_folder_that_was_saved_as_a_token_classifier_opens_whole(family):
    options = (T5 if family == "T5" else MODELS["BertModel"]) | {"id2label": dict(enumerate("abc"))}
    tagger = save_model(f"{family}ForTokenClassification", **options)
    save_tokenizer("base")
    ids = torch.tensor([[3, 5, 4, 1]])
    for classes in (None, ["a", "b", "c"]):
        torch.testing.assert_close(builders.text_classifier("base", classes)(ids).logits, tagger(ids).logits.mean(1))


def test_a_run_resumes_with_the_head_of_its_checkpoint(command):
    save_model("BertModel")
    save_tokenizer("base")
    command(*RUN, "model.name=base", "model.head=mean", "epochs=1")
    with pytest.warns(UserWarning, match="had an earlier model"):
        assert "at step 1" in command(*RUN, "model.name=base", "epochs=2", "resume=true")
    assert re.search("model.head: .*Did you mean 'mean'", command.error(*RUN, "model.name=base", "model.head=maen"))


def test_a_t5_whose_texts_have_no_end_token_gets_the_mean():
    save_model("T5ForConditionalGeneration")
    save_tokenizer("base", ends=False)
    with pytest.warns(UserWarning, match="no pipeline can run it: the tokenizer adds no end token"):
        assert scores_of(builders.text_classifier("base", 3), "base").shape == (4, 3)


@pytest.mark.parametrize("name", ["ViTModel", "ResNetForImageClassification"])
def test_an_image_classifier_opens_in_a_pipeline(command, name):
    pillow = pytest.importorskip("PIL.Image")
    if name == "ViTModel":
        save_model(name, image_size=8, patch_size=4, intermediate_size=8, **SIZES)
    else:
        save_model(name, embedding_size=4, hidden_sizes=[4], depths=[1], problem_type="multi_label_classification")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    command.write("base/preprocessor_config.json", json.dumps(settings))
    paths = [f"photos/{colour}/{number}.png" for colour in ("blue", "green", "red") for number in (1, 2)]
    for path in paths:
        pillow.new("RGB", (9, 12), path.split("/")[1]).save(command.write(path, ""))
    command("run", "image_classifier", "model.name=base", "data.path=photos", "output=out", "steps=1", SPY)
    loader = builders.image_data("photos", "base")["train"]
    batch = loader.collate_fn([loader.dataset[index] for index in range(len(paths))])
    trained = command.seen["trainer"].model.eval()(**batch).logits.softmax(1)
    assert_pipeline_gives("image-classification", paths, trained, ["blue", "green", "red"])
