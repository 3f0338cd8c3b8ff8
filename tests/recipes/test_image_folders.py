"""A folder of images gives every image, in its class and its split, or an error that names the cause."""

import json
import re
import shutil
import struct
import warnings

import numpy as np
import pytest
import torch
from internals import PRETRAINED_LOAD

from lean_trainer import builders

Image = pytest.importorskip("PIL.Image")
RAMP = np.linspace(0.1, 0.9, 64).reshape(8, 8)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The processor gives the pixels as they are."""

    def processor(images, return_tensors):
        return {"pixel_values": torch.tensor(np.stack(images))}

    monkeypatch.setattr(PRETRAINED_LOAD, lambda *arguments: processor)
    return tmp_path / "photos"


def put(root, *names, pixels=None, **options):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((RAMP * 255).astype(np.uint8) if pixels is None else pixels).save(root / name, **options)


def listed(root, **options):
    """For each part, its files and their classes."""
    data = builders.image_data(root, "", **options)
    return {
        part: {path.relative_to(root).as_posix(): data["classes"][label] for path, label in data[part].dataset}
        for part in ("train", "validation")
        if part in data
    }


def greys(root):
    """Of all images, in the order of their classes."""
    (batch,) = builders.image_data(root, "")["train"]
    return batch["pixel_values"][batch["labels"].argsort(), ..., 0].numpy()


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("Training/{}", "Validation/{}", "Testing/{}"),
        ("train_set/{}", "dev/{}", "test_set/{}"),
        ("TrainData/{}", "val2017/{}", "Test Images/{}"),
        ("seg_train/seg_train/{}", "seg_val/seg_val/{}", "seg_test/seg_test/{}"),
        ("archive/pets/train/{}", "archive/pets/valid/{}", "archive/pets/test/{}"),
        ("{}/train", "{}/val", "{}/test"),
    ],
)
def test_splits_are_no_classes(root, train, validation, test):
    def files(pattern):
        return {f"{pattern.format(name)}/1.png": name for name in ("cat", "dog")}

    put(root, *files(train), *files(test))
    with pytest.warns(UserWarning, match=r"(?i)test.*neither trained nor validated on"):
        assert listed(root) == {"train": files(train)}
        put(root, *files(validation))
        assert listed(root, validation=0.5) == {"train": files(train), "validation": files(validation)}


@pytest.mark.filterwarnings("error")
def test_the_test_folder_can_be_named_for_validation(root):
    put(root, "Training/cat/1.png", "Training/dog/1.png", "Testing/dog/a/1.png")
    assert listed(root, validation=root / "Testing")["validation"] == {"Testing/dog/a/1.png": "dog"}


@pytest.mark.parametrize(
    "names",
    [
        "Entrenamiento/cat Entrenamiento/dog Prueba/cat Prueba/dog",
        "train1/cat train1/dog train2/cat train2/dog",
        "train test",
        "cat dog test/cat test/dog",
        "car train/steam train/diesel",
    ],
)
def test_folders_that_may_be_splits_are_classes_only_if_the_user_says_so(root, names):
    files = {f"{name}/1.png": name.partition("/")[0] for name in names.split()}
    put(root, *files)
    with pytest.raises(ValueError, match=r"may be .*data\.path") as refusal:
        listed(root)
    keep = json.loads(re.search(r"keep_labels=(\[.*\])", str(refusal.value))[1])
    assert listed(root, keep_labels=keep) == {"train": files}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names",
    [
        "car train",
        "valid invalid",
        "bullet_train/images test_tube/images cat/images",
        "__background__ cat/__old cat/2024",
        "NA -1 0",
    ],
)
def test_other_folders_are_classes(root, names):
    files = {f"{name}/1.png": name.partition("/")[0] for name in names.split()}
    put(root, *files, "__MACOSX/cat/1.png", ".ipynb_checkpoints/1.png")
    assert listed(root) == {"train": files}


def test_links_are_followed_once_and_a_broken_one_is_named(root):
    put(root, "cat/1.png", "dog/1.png", "../more/2.png")
    (root / "cat/more").symlink_to(root.parent / "more")
    (root / "cat/up").symlink_to(root)
    (root.parent / "more/again").symlink_to(root / "cat")
    assert listed(root) == {"train": {"cat/1.png": "cat", "cat/more/2.png": "cat", "dog/1.png": "dog"}}
    shutil.rmtree(root.parent / "more")
    with pytest.raises(ValueError, match=r"cat.more links to"):
        listed(root)


def test_no_image_is_dropped_silently(root):
    put(root, "cat/IMG_1", "dog/1.jpg_large", "dog/2.jpg", "stray.jpg", format="JPEG")
    for name in ("cat/notes.txt", "dog/2.NEF"):
        (root / name).write_text("BMW")
    with pytest.warns(UserWarning, match=r"1 images of no class, first stray\.jpg"):
        assert list(listed(root)["train"]) == ["cat/IMG_1", "dog/1.jpg_large", "dog/2.jpg"]
    (root / "stray.jpg").rename(root / "cat/scan.dcm")
    with pytest.raises(ValueError, match=r"cannot read .*scan\.dcm"):
        listed(root)


@pytest.mark.parametrize("name", ["train/dog/2.jpg", "train/dog/2.png", "val/dog/2.jpg", "val/dog/2.tif"])
def test_a_truncated_image_is_refused_before_training(root, name):
    put(root, "train/cat/1.png", "train/dog/1.png")
    put(root, name, pixels=np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    (root / name).write_bytes((root / name).read_bytes()[:-300])
    with pytest.raises(ValueError, match=f"{name.replace('/', '.')} cannot be read"):
        listed(root)


@pytest.mark.parametrize(
    ("dtype", "white", "is_standard"),
    [
        ("float32", 1, True),
        ("float32", 255, True),
        ("uint16", 65535, True),
        (">u2", 65535, True),
        ("uint16", 4095, False),
        ("int32", 65535, True),
        ("int32", 2**31 - 1, False),
    ],
)
def test_deep_images_keep_their_greys_and_their_brightness(root, dtype, white, is_standard):
    for name, ramp in (("bright", RAMP), ("dim", RAMP / 3)):
        put(root, f"{name}/1.tif", pixels=(ramp * white).astype(dtype))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        np.testing.assert_allclose(greys(root), np.stack([RAMP, RAMP / 3]) * 255, atol=1.5)
    assert [f"{white} as white" in str(each.message) for each in said] == [True] * (not is_standard)


@pytest.mark.parametrize(("dtype", "low", "high"), [("int32", -1000, 3000), ("uint16", 29000, 30000), ("f4", 0, 0.01)])
def test_values_that_are_signed_or_close_together_fill_the_scale(root, dtype, low, high):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    for name, part in (("bright", ramp), ("dim", ramp / 2)):
        put(root, f"{name}/1.tif", pixels=(low + part * (high - low)).astype(dtype))
    with pytest.warns(UserWarning, match=f"{low} as black"):
        np.testing.assert_allclose(greys(root), np.stack([ramp, ramp / 2]) * 255, atol=1.5)


def test_an_image_that_cannot_be_shown_in_8_bits_is_named(root):
    put(root, "cat/1.tif", "dog/1.tif", pixels=(RAMP * 4000).astype("f4"))
    for pixels, expected in ((RAMP, "nearly one grey"), (np.where(RAMP > 0.5, np.nan, RAMP), "NaN")):
        put(root, "dog/odd.tif", pixels=pixels.astype("f4"))
        with pytest.raises(ValueError, match=rf"odd\.tif has .*{expected}"):
            listed(root)
    put(root, "dog/odd.tif", save_all=True, append_images=[Image.new("L", (8, 8))])
    with pytest.raises(ValueError, match=r"odd\.tif .*a stack of 2 images"):
        listed(root)


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 65535)])
def test_an_image_on_its_side_is_turned_upright(root, dtype, white):
    exif = Image.Exif()
    exif[0x0112] = 6
    put(root, "a/1.tif", "b/1.png", pixels=(RAMP[4:] * white).astype(dtype), exif=exif)
    np.testing.assert_allclose(greys(root), np.stack([np.rot90(RAMP[4:], -1)] * 2) * 255, atol=1.5)


def test_a_tiffs_unsigned_32_bits_and_its_16_bits_a_colour(root):
    def write(pixels):
        """Pillow writes neither."""
        data, channels = pixels.tobytes(), pixels.shape[2]
        tags = {256: 8, 257: 8, 258: 8 * pixels.itemsize, 262: min(channels, 2), 273: 8, 277: channels, 279: len(data)}
        entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
        content = b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries
        (root / "a/1.tif").write_bytes(content + bytes(4))

    put(root, "a/1.tif", "b/1.png")
    write((RAMP[..., None] * 2**32).astype("<u4"))
    with pytest.warns(UserWarning, match="4294967295 as white"):
        np.testing.assert_allclose(greys(root)[0], RAMP * 255, atol=1.5)
    write((np.dstack([RAMP] * 3) * 4095).astype("<u2"))
    with pytest.raises(ValueError, match=r"1\.tif uses few of its 16 bits"):
        listed(root)
