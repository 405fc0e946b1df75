"""Takes the first few samples of a sampled step, with what the model predicted in that step."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np
import optree

from ...data.structure import Nest
from ...protocols.layout import FEW_SAMPLES, Capture, Layout
from ...protocols.tensors import Array, Tensors
from ...record import budget
from ...record.context import ObserverContext
from ...record.observer import Observer, Training
from ...record.sample import Sample
from ...reduce.digest import Digest
from ...reduce.transfer import fetch_later
from ...run import samples
from ...run.errors import attempt
from ..recent_batches import fields
from . import tokenizers
from .batch import FedBatch
from .description import describe
from .text import Speller

MOST_BYTES = 16 << 20  # of the rows that are taken from one step; a larger sample is not shown


@dataclass(frozen=True, eq=False)
class _Taken:
    fed: FedBatch
    setters: list[tuple[Callable[[np.ndarray], object], str]]  # each with the array's type
    arrays: "Future[list[np.ndarray]]"


class SampleTaker(Observer):
    """Keeps the document `samples` up to date. It makes no pass, and waits for no device."""

    title = "Showing samples"

    def __init__(self, context: ObserverContext, tokenizer: object = None) -> None:
        self._context, self._speller = context, Speller(tokenizers.given(tokenizer))
        self._taking = context.allowance(budget.TAKING_SAMPLES)
        self._showing = context.allowance(budget.SHOWING_SAMPLES)
        self._taken: _Taken | None = None
        self._next_step, self._has_searched = 0, False

    def look_in(self, *owners: object) -> None:
        """For a tokenizer, unless there is one. A trainer gives its data and its processor."""
        if self._speller.decoder is None:
            with attempt("Looking for a tokenizer"):
                self._speller = Speller(tokenizers.held_by(owners))

    def on_begin(self, training: Training) -> None:
        self._training, self._has_searched = training, False

    @property
    def wants_samples(self) -> bool:
        context = self._context
        return context.step > self._next_step or self._taking.is_due or not context.paces_itself

    def on_sample(self, sample: Sample) -> None:
        with self._taking.spending():
            self._next_step = max(2 * sample.step, sample.step + 1)
            self._taken = self._take(sample) or self._taken

    def on_publish(self) -> None:
        if self._taken and self._taken.arrays.done() and self._showing.is_due:
            self._show(self._taken)

    def on_memory_shortage(self) -> None:
        self._taken = None

    def on_end(self) -> None:
        if self._taken:
            self._show(self._taken)

    def _take(self, sample: Sample) -> _Taken | None:
        tensors, batch = sample.tensors, fields(sample.batch, self._training.inside_fit)
        if not (inputs := dict(_named(tensors, batch.x))):
            return None
        fed = self._outline(sample, int(next(iter(inputs.values())).shape[0]))
        prediction, mask = self._prediction(sample.capture, fed)
        wanted: list[tuple[Callable[[np.ndarray], object], Array]] = [
            *((partial(fed.inputs.__setitem__, name), x) for name, x in inputs.items()),
            *((partial(fed.targets.__setitem__, name), y) for name, y in _named(tensors, batch.y)),
            *((fed.weights.append, w) for _, w in _named(tensors, (batch.sample_weight, mask))),
        ]
        wanted = [(setter, x) for setter, x in wanted if x.shape[0] == fed.size]
        room = min(MOST_BYTES, self._context.memory.reserved("step"))
        each = sum(tensors.nbytes(x) for _, x in wanted) / fed.size
        if not (rows := min(FEW_SAMPLES, fed.size, int(room // max(each, 1)))):
            return None
        cuts = [_first(tensors, x, rows) for _, x in wanted]
        if prediction is not None:
            fit = room * int(prediction.shape[0]) // max(tensors.nbytes(prediction), 1)
            if fit := min(rows, fit, int(prediction.shape[0])):
                wanted.append((partial(setattr, fed, "prediction"), prediction))
                cuts.append(_first(tensors, prediction, fit))
        setters = [(setter, tensors.dtype(x)) for setter, x in wanted]
        return _Taken(fed, setters, fetch_later(tensors, cuts))

    def _outline(self, sample: Sample, size: int) -> FedBatch:
        model, layout = self._training.model, sample.capture.layout
        config = vars(model.networks[0]).get("config")  # as in transformers
        names = getattr(config, "id2label", None)
        names = names if isinstance(names, Mapping) else {}
        return FedBatch(
            *(sample.step, size, model.objective()),
            *_how_it_reads(layout),
            {n: str(name) for n, name in names.items() if not str(name).startswith("LABEL_")},
            has_decoder=getattr(config, "is_encoder_decoder", None) is True,
        )

    def _prediction(self, capture: Capture, fed: FedBatch) -> tuple[Array, Array]:
        """With its mask. Where the adapter gives none, it is the output that the loss reads."""
        if capture.returned is not None:
            return next(iter(capture.returned), None), None
        name = fed.objective.output if fed.objective else None
        output = capture.layout.last_output(name)
        if not (output and output.pieces and (name or self._context.records_all_layers)):
            return None, None
        piece, fed.predicted_by = output.pieces[0], "" if name else output.layer
        values = capture.tensors[piece.values]
        is_usable = not isinstance(values, Digest) and tuple(values.shape[:1]) == (fed.size,)
        return values if is_usable else None, piece.mask and capture.tensors[piece.mask]

    def _show(self, taken: _Taken) -> None:
        self._taken, fed = None, taken.fed
        for (setter, dtype), array in zip(taken.setters, taken.arrays.result(), strict=True):
            if "float" in dtype:
                array = array.astype(np.float32, copy=False)
            elif array.dtype.kind == "f":  # from a device, all come as floats
                array = array.astype(np.int64)
            setter(array)
        if fed.vocabularies and not self._has_searched:
            self._has_searched = True
            with self._context.one_off():
                self._find_tokenizer(fed.vocabularies)
        with self._showing.spending(), np.errstate(all="ignore"):
            samples.put(self._context.store, samples=describe(fed, self._speller))

    def _find_tokenizer(self, vocabularies: list[int]) -> None:
        self.look_in(*self._training.model.networks)
        if self._speller.decoder is None:
            with attempt("Looking for a tokenizer"):
                self._speller = Speller(tokenizers.in_main(vocabularies))


def _how_it_reads(layout: Layout) -> tuple[list[int], bool, bool]:
    """A FedBatch's `vocabularies`, `reads_sequences` and `has_channels_first`."""
    embeddings = [layer.settings for layer in layout.layers if layer.role == "embedding"]
    sizes = [one.get("num_embeddings") or one.get("input_dim") for one in embeddings]
    sizes += [w.shape[0] for w in layout.weights if w.role == "embedding"]
    kinds = ("dense", "convolution", "recurrent")
    first = next((layer for layer in layout.layers if layer.role in kinds), None)
    output = next((one for one in layout.outputs if first and one.layer == first.name), None)
    is_along_time = first and first.role == "convolution" and output and len(output.shape) == 3
    reads_sequences = is_along_time or any(layer.role == "recurrent" for layer in layout.layers)
    is_first = bool(output and output.channels_first)
    return [int(size) for size in sizes if size], bool(reads_sequences), is_first


def _named(tensors: Tensors, nest: Nest) -> Iterator[tuple[str, Array]]:
    """The dense tensors that have samples, each with its key. Of replicas, the first one's."""
    paths, found, _ = optree.tree_flatten_with_path(nest)
    for path, leaf in zip(paths, found, strict=True):
        parts = [] if tensors.is_composite(leaf) else tensors.parts(leaf)
        if parts and len(parts[0].shape) and 0 not in parts[0].shape:
            keys = [key for key in path if isinstance(key, str)]
            is_unique = len(found) == 1 or (keys and keys[-1] == path[-1])
            yield "/".join(map(str, keys if is_unique else path)), parts[0]


def _first(tensors: Tensors, array: Array, rows: int) -> Array:
    """A copy, since the loop may reuse its own. Joining a device's tensors makes one."""
    if tensors.is_on_device(array):
        return tensors.cut(array, 0, rows)
    return np.array(tensors.to_numpy(array)[:rows])
