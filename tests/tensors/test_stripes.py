"""A striped round's arithmetic, held against the merge of whole candidates."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2pd import weights
from p2pd.core.manifest import MergeSettings
from p2pd.tensors import native
from p2pd.tensors.codecs import CODECS as BY_NAME
from p2pd.tensors.exchange import Term, outer_step, screen_delta, write_weights
from p2pd.tensors.stripes import REDUCED_CODEC, cut_slice, reduce_slices, stripe_layouts, striped_step
from tests.tensors.support import CODECS, refused, seeded, spec, write_delta

SPECS = (
    spec("a", 37, 31),
    spec("b.running_mean", 300, role="buffer"),
    spec("b.running_var", 300, role="buffer"),
    spec("c", 0),
    spec("d"),
    spec("e", 2001),
)
TRAINABLE = [each.path for each in SPECS if each.role == "trainable"]


def draw(random, specs=SPECS, times=1.0):
    return {each.path: np.asarray(times * random.standard_normal(each.shape), np.float32) for each in specs}


def as_head(folder, name, arrays, specs=SPECS):
    write_weights(weights.save(arrays, folder / f"{name}-cut"), folder / name, specs)
    return folder / name


def terms_for(folder, codec):
    """The last has buffers that are out of line, and the first has two candidates."""
    random = np.random.default_rng(0)
    paths = [write_delta(folder, n, draw(random, times=1 if n < 5 else 50), SPECS, codec) for n in range(6)]
    rest = [Term((path,), 1.0 + n, 1.0 if n else 0.5, f"author {n}") for n, path in enumerate(paths[2:])]
    return [Term(tuple(paths[:2]), 3.0, author="first"), *rest]


def reduced(folder, terms, parent, settings, count):
    found = []
    for index, layout in enumerate(stripe_layouts(SPECS, settings.codec, count)):
        sliced = []
        for term in terms:
            files = tuple(path.with_name(f"{path.name}-{index}") for path in term.paths)
            for whole, out in zip(term.paths, files, strict=True):
                cut_slice(whole, out, layout, SPECS, settings.codec)
            sliced.append(Term(files, term.weight, term.scale, term.author))
        reduce_slices(sliced, folder / f"stripe{index}", layout, parent, SPECS, settings)
        found.append((layout, folder / f"stripe{index}"))
    return found


def stepped(step, folder, parent, momentum, inputs, settings):
    outputs = {"weights_out": folder / "next", "momentum_out": folder / "next-momentum"}
    for path in outputs.values():
        path.unlink(missing_ok=True)
    step(parent, momentum, inputs, SPECS, settings, **outputs)
    return [{name: np.array(each) for name, each in weights.load(path).items()} for path in outputs.values()]


@seeded
@given(st.lists(st.tuples(st.integers(0, 3000), st.booleans()), max_size=6), st.integers(1, 20))
def test_stripes_cover_every_value_once_and_part_only_between_tiles(sizes, count):
    specs = [spec(f"t{n}", size, role="buffer" if b else "trainable") for n, (size, b) in enumerate(sizes)]
    layouts = stripe_layouts(specs, "int2", count)
    pieces = [piece for layout in layouts for piece in layout.pieces]

    assert len(layouts) == count
    for each in specs:
        own = [piece for piece in pieces if piece.spec is each]
        assert [n for piece in own for n in range(piece.start, piece.stop)] == list(range(each.shape[0]))
        assert all(piece.start % 256 == 0 for piece in own)
        assert each.role == "trainable" or len(own) <= 1
    if not any(is_buffer for _, is_buffer in sizes):
        tiles = [sum(math.ceil(piece.size / 256) for piece in layout.pieces) for layout in layouts]
        assert max(tiles) - min(tiles) <= 1


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(("rule", "trim"), [("mean", 0.0), ("whitened", 0.0), ("whitened", 0.25)])
def test_a_striped_step_is_the_whole_merges_mean_rounded_once(tmp_path, codec, rule, trim):
    settings = MergeSettings(rule=rule, codec=codec, trim=trim, root_ema=0.7, momentum=0.6)
    random, terms = np.random.default_rng(1), terms_for(tmp_path, codec)
    before, trainable = draw(random), [each for each in SPECS if each.role == "trainable"]
    velocity = draw(random, trainable)
    parent, momentum = as_head(tmp_path, "parent", before), as_head(tmp_path, "v", velocity, trainable)
    # From no momentum, the next one is the mean with its gain.
    whole, means = stepped(outer_step, tmp_path, parent, None, terms, settings)

    for count in (1, 3, 40):
        stripes = reduced(tmp_path, terms, parent, settings, count)
        after, next_velocity = stepped(striped_step, tmp_path, parent, momentum, stripes, settings)
        for path in TRAINABLE:
            step, rounding = np.empty(means[path].size), BY_NAME[REDUCED_CODEC[codec]]
            rounding.decode(rounding.encode(means[path].reshape(-1)), 0, step)
            step = step.reshape(means[path].shape)
            v = velocity[path].astype(np.float64) * 0.6 + step
            assert np.array_equal(next_velocity[path], v.astype(np.float32))
            assert np.array_equal(after[path], ((step + v * 0.6) * 0.7 + before[path]).astype(np.float32))
        for path in ("b.running_mean", "b.running_var"):
            assert np.array_equal(after[path], whole[path])


@pytest.mark.parametrize("codec", CODECS)
def test_reducers_agree_with_or_without_the_c_kernel(tmp_path, monkeypatch, codec):
    settings, terms = MergeSettings(rule="whitened", codec=codec), terms_for(tmp_path, codec)
    parent = as_head(tmp_path, "parent", draw(np.random.default_rng(1)))
    with_c = [path.read_bytes() for _, path in reduced(tmp_path, terms, parent, settings, 3)]
    monkeypatch.setattr(native, "kernel", None)

    assert [path.read_bytes() for _, path in reduced(tmp_path, terms, parent, settings, 3)] == with_c


@pytest.mark.parametrize("codec", CODECS)
def test_the_slices_squares_add_up_to_the_candidates_norm(tmp_path, codec):
    delta, total = write_delta(tmp_path, "x", draw(np.random.default_rng(0)), SPECS, codec), 0.0
    for layout in stripe_layouts(SPECS, codec, 5):
        cut_slice(delta, tmp_path / "slice", layout, SPECS, codec)
        total += layout.slice.squares(tmp_path / "slice")

    assert math.sqrt(total) == pytest.approx(screen_delta(delta, SPECS, codec), rel=1e-12)


def test_a_slice_with_a_nan_or_another_layout_is_refused(tmp_path):
    delta, file = write_delta(tmp_path, "x", draw(np.random.default_rng(0)), SPECS), tmp_path / "slice"
    first, last = stripe_layouts(SPECS, "fp32", 2)
    cut_slice(delta, file, last, SPECS, "fp32")
    sound = file.read_bytes()

    with refused("bad_layout"):
        first.slice.squares(file)
    for cut_short in (b"", sound[:-4]):
        file.write_bytes(cut_short)
        with refused("bad_layout"):
            last.slice.squares(file)
    file.write_bytes(sound[:-4] + np.float32("nan").tobytes())
    with refused("not_finite", "e"):
        last.slice.squares(file)


def test_one_stripe_takes_a_thousand_slices(tmp_path):
    specs, settings = [spec("w", 512)], MergeSettings(rule="mean", codec="fp32")
    (layout,) = stripe_layouts(specs, "fp32", 1)
    delta = write_delta(tmp_path, "x", {"w": np.full(512, 0.5, np.float32)}, specs)
    cut_slice(delta, tmp_path / "slice", layout, specs, "fp32")
    terms = [Term((tmp_path / "slice",), 1.0)] * 1000
    reduce_slices(terms, tmp_path / "out", layout, tmp_path / "unread", specs, settings)

    assert layout.reduced.squares(tmp_path / "out") == 512 * 0.25
