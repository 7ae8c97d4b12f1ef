"""Whatever a constructor does, the result is the eager model."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from eager_comparison import differences, differences_from_eager, eager_and_deferred
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Built, assert_builds_as_eager, deferred, eager, mlp
from torch import nn
from torch.nn.utils import parametrizations, prune

from fewbits.meta_init import init_meta_context, is_on_meta_device, materialize_module
from fewbits.meta_init._record import meta_kernels, recorder

pytestmark = pytest.mark.usefixtures("any_size")


def old_weight_norm():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(nn.Conv1d(3, 4, 3))


LAYERS = {
    "Linear": lambda: nn.Linear(7, 5),
    "Linear-bf16": lambda: nn.Linear(7, 5, dtype=torch.bfloat16),
    "Linear-complex": lambda: nn.Linear(7, 5, dtype=torch.complex64),
    "Bilinear": lambda: nn.Bilinear(3, 4, 5),
    "Conv3d": lambda: nn.Conv3d(2, 4, 3, groups=2),
    "channels_last": lambda: nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last),
    "ConvTranspose2d": lambda: nn.ConvTranspose2d(2, 3, 3),
    "Embedding": lambda: nn.Embedding(11, 5, padding_idx=2),
    "EmbeddingBag": lambda: nn.EmbeddingBag(3, 3),
    "BatchNorm2d": lambda: nn.BatchNorm2d(3),
    "GroupNorm": lambda: nn.GroupNorm(2, 4),
    "RMSNorm": lambda: nn.RMSNorm(4),
    "PReLU": lambda: nn.PReLU(3),
    "LSTM": lambda: nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3),
    "GRUCell": lambda: nn.GRUCell(4, 6),
    "MultiheadAttention": lambda: nn.MultiheadAttention(8, 2, add_bias_kv=True, kdim=3),
    "Transformer": lambda: nn.Transformer(8, 2, 2, 2, 16, batch_first=True),
    "AdaptiveSoftmax": lambda: nn.AdaptiveLogSoftmaxWithLoss(32, 20, [5, 10]),
    "ParameterDict": lambda: nn.ParameterDict({"a": torch.rand(3), "b": torch.randn(20)}),
    "CrossEntropyLoss": lambda: nn.CrossEntropyLoss(torch.rand(4)),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(4, 5)),
    "old-weight_norm": old_weight_norm,
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(20, 5)),
    "old-spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(20, 5)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 6)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(6, 6), "weight", 0.5),
}


@pytest.mark.parametrize("name", LAYERS)
def test_torchs_layers(name):
    assert differences_from_eager(LAYERS[name]) == []


INITIALISERS = {
    "trunc_normal_": nn.init.trunc_normal_,
    "trunc_normal_-wide": lambda w: nn.init.trunc_normal_(w, std=0.02),
    "trunc_normal_-narrow": lambda w: nn.init.trunc_normal_(w, a=0.1, b=0.3),
    "orthogonal_": nn.init.orthogonal_,
    "sparse_": lambda w: nn.init.sparse_(w, 0.5),
    "eye_": nn.init.eye_,
    "dirac_": lambda w: nn.init.dirac_(w.view(6, 5, 2)),
    "xavier_normal_": nn.init.xavier_normal_,
    "transposed": lambda w: nn.init.normal_(w.T),
    "column": lambda w: nn.init.uniform_(w[:, 1]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", INITIALISERS)
def test_torchs_initialisers_inside_and_after_the_context(name, dtype):
    def initialised(layer):
        INITIALISERS[name](layer.weight)
        return layer

    def build():
        return nn.Linear(10, 6, dtype=dtype)

    assert differences_from_eager(lambda: initialised(build())) == []
    expected, next_draw = initialised(eager(build)), torch.rand(3)
    model = initialised(deferred(build))
    assert torch.equal(torch.rand(3), next_draw)
    assert is_on_meta_device(model)
    assert differences(expected, materialize_module(model)) == []


CONSTRUCTORS = []


def case(constructor):
    CONSTRUCTORS.append(constructor)
    return constructor


@case
def ties_buffers_and_attributes(self):
    self.embedding, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
    self.head.weight = self.embedding.weight
    self.register_buffer("inv_freq", 1 / 1e4 ** (torch.arange(0, 8, 2) / 8), persistent=False)
    self.wrapped = nn.Buffer(torch.rand(2))
    self.plain = torch.randn(3)
    self.nested = {"a": [torch.rand(2), (self.plain[1:],)]}


@case
def a_parent_that_initialises_its_children_again(self):
    self.layers = mlp()
    self.apply(lambda m: nn.init.normal_(m.weight) if isinstance(m, nn.Linear) else None)
    self.layers[1].weight.data.mul_(0.5)


@case
def a_constructor_that_skips_meta_tensors(self):
    self.layer = nn.Linear(4, 4)
    if self.layer.weight.device.type != "meta" and not self.layer.bias.is_meta:
        self.layer.weight.data.copy_(torch.rand(4, 4, device=self.layer.weight.device))


@case
def values_read_into_python(self):
    self.rates = torch.tensor(torch.linspace(0, 0.1, 4).tolist())
    self.items = torch.tensor([x.item() for x in torch.rand(3)])
    self.scalars = torch.tensor([torch.rand(()), torch.rand(())])
    self.sized = torch.rand(torch.randint(1, 9, ()))
    self.chosen = torch.ones(2) if torch.rand(()) > 0.5 else torch.zeros(3)
    self.text = torch.tensor(float(f"{torch.rand(()):.3f}"))
    self.found = torch.nonzero(torch.rand(9) > 0.5), torch.rand(9).round().unique()


@case
def data_assignment(self):
    self.a, self.b, self.c = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)
    old = self.a.weight.data
    self.a.weight.data = torch.randn(5, 2, dtype=torch.float64)
    self.b.weight.data = self.c.weight.data
    self.c.weight.data += old


@case
def writes_through_views(self):
    self.whole = torch.zeros(4, 6)
    self.before = self.whole + 1
    self.whole[:, ::2] = torch.rand(4, 3)
    self.whole.T[1].normal_()
    self.whole.view(torch.int32)[0, 0] = 7
    self.whole[self.whole > 0.8] = -1
    self.whole[torch.tensor([0, 2])] += 1
    self.whole.unsafe_chunk(2)[1].mul_(3)
    self.whole[0].copy_(self.whole[3])
    self.diagonal = self.whole.diagonal().add_(1)


@case
def changes_of_shape(self):
    self.a = torch.rand(2, 3).t_().unsqueeze_(0)
    self.b = torch.rand(4).resize_(2)
    self.c = torch.Tensor().resize_(3, 2).normal_()
    self.d = torch.add(self.a, 1, out=torch.empty(0))
    self.e = torch.empty(0).set_(self.c)
    self.f = torch.sort(self.c, out=(torch.empty(0), torch.empty(0, dtype=torch.long)))[1]
    self.g = torch.randn(20, out=torch.empty(0))
    self.h = torch.rand(2).resize_(5)
    self.h[2:] = 1


@case
def legacy_constructors(self):
    self.a = nn.Parameter(torch.Tensor(3, 4).uniform_())
    self.b = torch.FloatTensor([1, 2]), torch.LongTensor(3).zero_(), self.a.new(2).fill_(1)


@case
def deep_copies(self):
    self.first = Built(ties_buffers_and_attributes)
    self.second = copy.deepcopy(self.first)
    self.shallow = copy.copy(self.first.head.bias), copy.copy(self.first.plain)
    self.first.plain.add_(self.second.plain.flip(0))


@case
def two_versions_of_one_storage_in_one_op(self):
    old = torch.rand(400)
    new = copy.deepcopy(old).add_(1)
    self.same = torch.tensor(torch.equal(old, new))
    self.distance = torch.dist(old, new), torch.normal(old, new), torch.poisson(old + new)


@case
def numpy_arrays(self):
    array = np.arange(6, dtype=np.float32)
    self.shared = nn.Parameter(torch.from_numpy(array))
    self.copied, self.derived = torch.tensor(array), self.shared.detach() * 2
    array += 1
    self.shared.data.mul_(3)
    self.seen = torch.tensor(array)
    self.exported = torch.rand(4)
    self.exported.numpy()[0] = 5
    self.computed = torch.as_tensor(np.sin(np.asarray(torch.rand(3))))
    self.applied = torch.rand(3).apply_(lambda x: x + 1)


@case
def reseeding(self):
    self.a = torch.rand(20)
    torch.manual_seed(7)
    self.b = torch.rand(20)
    torch.manual_seed(7)
    self.c = torch.rand(20)
    with torch.random.fork_rng(devices=[]):
        self.d = torch.randn(20)
        torch.manual_seed(torch.initial_seed() + 1)
        self.e = torch.rand(3)
    self.state = torch.get_rng_state()
    self.f = torch.randn(20)
    torch.set_rng_state(self.state.clone())
    self.g = torch.rand(3)
    self.derived = (
        torch.get_rng_state()[24:40].float(),
        torch.tensor(torch.get_rng_state().tolist()),
    )


@case
def another_number_of_threads(self):
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        self.total = torch.rand(10**6).sum()
    finally:
        torch.set_num_threads(threads)


@case
def own_generators(self):
    generator = torch.Generator().manual_seed(3)
    self.a = torch.randn(40, generator=generator), torch.rand(3)
    self.b = torch.randperm(9, generator=generator)
    self.c = torch.empty(20).uniform_(generator=generator)


@case
def other_distributions(self):
    self.odd = torch.randn(3), torch.randn(20), torch.randn(2)  # leaves a spare normal behind
    self.a = torch.rand(20).bernoulli(), torch.empty(5).exponential_(), torch.randint(9, (4,))
    self.b = torch.multinomial(torch.rand(5), 2), F.dropout(torch.ones(9)), torch.randperm(5)
    self.c = torch.normal(1.0, 2.0, (20,)), torch.normal(torch.zeros(20), 3.0)
    self.d = torch.distributions.Beta(1.0, 2.0).sample((3,)), torch.rand_like(torch.ones(3, 2).T)


@case
def a_forward_pass(self):
    self.net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(2))
    self.lstm, self.attention = nn.LSTM(16, 4), nn.TransformerEncoderLayer(4, 2, 8)
    with torch.no_grad():
        self.output = self.attention(self.lstm(self.net(torch.rand(3, 1, 6, 6)))[0])
    self.head = nn.Linear(self.output.shape[-1], 2)


@case
def a_training_step(self):
    self.net = mlp()
    optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
    self.net(torch.rand(3, 20)).square().sum().backward()
    optimizer.step()


@case
def lazy_modules_with_a_dry_run(self):
    self.net = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    self.net(torch.rand(3, 7))


@case
def skipped_initialisation(self):
    self.layer = nn.utils.skip_init(nn.Linear, 4, 4, bias=False)
    self.layer.weight.data.fill_(2)
    self.after = torch.rand(2)


@case
def another_default_dtype(self):
    torch.set_default_dtype(torch.float64)
    try:
        self.a = nn.Linear(3, 3), torch.arange(5) / 3, torch.arange(3).sin(), torch.ones(2)
    finally:
        torch.set_default_dtype(torch.float32)


@case
def autocast_and_inference_mode(self):
    with torch.autocast("cpu"):
        self.a = torch.rand(3, 3) @ torch.rand(3, 3)
    normal = torch.rand(3, 4)
    with torch.inference_mode():
        self.b = F.linear(normal, torch.rand(2, 4)).reshape(-1).to(torch.float64).contiguous()
        normal.reshape(-1)[0] = 2
    self.c = normal


@case
def complex_numbers(self):
    z = torch.randn(5, 5, dtype=torch.complex64)
    self.a = z.conj(), z.mH @ z, z.conj().imag + 1, torch.polar(torch.ones(3), torch.rand(3))
    z.real.zero_()


@case
def functions_that_notice_observers(self):
    x = torch.randn(30, 30)
    self.a = torch.linalg.svdvals(x), torch.linalg.eigvalsh(x @ x.T), torch.linalg.eigvals(x)
    self.b = torch.linalg.norm(x, 2), torch.linalg.matrix_norm(x, "nuc"), x.norm("nuc")
    self.c = torch.randn(5, 5, 5, dtype=torch.cfloat) @ torch.randn(1, 5, 5, dtype=torch.cfloat)
    self.d = x.tensor_split(torch.tensor([3, 9]))


@case
def strides_that_meta_kernels_get_wrong(self):
    a, b = torch.rand(5, 10).T, torch.rand(10, 5)
    self.a = torch.copysign(a, b).normal_(), torch.logical_or(b, a), a // b


@case
def a_loaded_state_dict(self):
    file = io.BytesIO()
    file.write(SAVED)
    file.seek(0)
    self.net = mlp()
    self.net.load_state_dict(torch.load(file))


def _saved():
    file = io.BytesIO()
    torch.save(mlp().state_dict(), file)
    return file.getvalue()


SAVED = _saved()


@pytest.mark.parametrize("constructor", CONSTRUCTORS, ids=lambda function: function.__name__)
def test_a_constructor(constructor):
    assert_builds_as_eager(constructor)


def test_a_constructor_gets_the_real_numbers():
    with init_meta_context():
        rates = torch.linspace(0, 0.1, 4).tolist()
    assert rates == torch.linspace(0, 0.1, 4).tolist()


def test_a_real_tensor_is_read_when_it_is_used_and_written_when_it_is_written():
    def build():
        source, target = given[-1]

        def constructor(self):
            self.layer = nn.Linear(30, 30)
            self.layer.weight.data.copy_(source.T)
            self.values = torch.ones(30) * torch.linalg.svdvals(source)
            source.add_(1)
            target.data = torch.rand(3)
            target.normal_()
            self.target = target

        given.pop()
        return Built(constructor)

    source = torch.randn(30, 30)
    given = [(source.clone(), torch.zeros(3)) for _ in range(2)]
    assert differences_from_eager(build) == []


def test_a_generator_kept_by_the_module_continues_as_in_the_eager_build():
    def constructor(self):
        self.own = torch.Generator().manual_seed(1)
        self.noise = torch.rand(30, generator=self.own)
        self.twin = self.own.clone_state()

    expected, model = eager_and_deferred(lambda: Built(constructor))
    assert torch.equal(model.own.get_state(), expected.own.get_state())
    assert torch.equal(materialize_module(model).twin.get_state(), expected.twin.get_state())


def test_a_lazy_module_without_a_dry_run_stays_lazy():
    expected, model = eager_and_deferred(lambda: nn.LazyLinear(3))
    assert type(materialize_module(model).weight) is nn.UninitializedParameter
    x = torch.rand(2, 5)
    assert torch.equal(eager(model, x), eager(expected, x))


def test_sparse_tensors_are_real_at_once():
    def constructor(self):
        dense = torch.rand(300)
        self.a = torch.sparse_coo_tensor(torch.arange(300)[None], dense, check_invariants=False)
        dense.mul_(2)
        self.b = torch.eye(3).to_sparse()
        self.c = self.b @ torch.rand(3, 2)

    expected, model = eager_and_deferred(lambda: Built(constructor))
    materialize_module(model)
    assert all(
        torch.equal(getattr(model, n).to_dense(), getattr(expected, n).to_dense()) for n in "abc"
    )


@torch.library.custom_op("meta_init_tests::add_noise", mutates_args=["x"])
def add_noise(x: torch.Tensor) -> None:
    x += torch.rand(x.shape)


def test_a_custom_op_that_draws_without_saying_so():
    def constructor(self):
        self.a = torch.rand(20)
        add_noise(self.a)
        self.b = torch.rand(20)

    assert_builds_as_eager(constructor)


def test_fused_attention_may_give_shapes_but_not_values():
    def constructor(self):
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
        with torch.no_grad():
            self.output = self.layer(torch.rand(2, 3, 8))

    model = deferred(Built, constructor)
    assert model.output.shape == (2, 3, 8)
    with pytest.raises(RuntimeError, match="multi_head_attention_forward"):
        materialize_module(model)
    del model.output
    assert not is_on_meta_device(materialize_module(model))


def test_a_function_that_reads_memory_directly_is_named():
    with init_meta_context():
        packed = nn.utils.rnn.pack_sequence([torch.ones(2, 3)])
        with pytest.raises(RuntimeError, match="gru reads a tensor's memory directly"):
            nn.GRU(3, 3)(packed)


def test_a_plain_meta_tensor_cannot_be_written_into_a_deferred_one():
    weight = deferred(mlp)[0].weight.data
    with pytest.raises(RuntimeError, match=r"aten\.add_.*plain meta tensor"):
        weight.add_(torch.ones(20, device=weight.device))


def test_a_view_from_before_a_storage_grew_is_refused():
    def constructor(self):
        self.a = torch.rand(2)
        self.view = self.a[:1]
        self.a.resize_(9).zero_()

    with pytest.raises(RuntimeError, match="resize_"):
        materialize_module(deferred(Built, constructor))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: torch.ones(2) + torch.ones(3),
        lambda: torch.ones(20).normal_(std=-1),
        lambda: torch.ones(2).uniform_(1, 0),
        lambda: torch.rand(2, dtype=torch.int64),
        lambda: torch.empty(-1),
        lambda: torch.ones(2).as_strided((9,), (1,)),
        lambda: torch.ones(2, requires_grad=True).zero_(),
    ],
)
def test_a_mistake_raises_what_it_raises_eagerly(mistake):
    with pytest.raises(RuntimeError) as expected:
        mistake()
    with pytest.raises(RuntimeError) as found:
        deferred(mistake)
    assert str(found.value).split("\n")[0] == str(expected.value).split("\n")[0]


# Each takes two 6 x 6 tensors, and returns one: a new tensor, a view, or its own argument.
STEPS = [
    lambda a, b: torch.randn(6, 6),
    lambda a, b: torch.rand(12, 6)[::2],
    lambda a, b: a.T,
    lambda a, b: a.clone(),
    lambda a, b: copy.deepcopy(a),
    lambda a, b: a.normal_(),
    lambda a, b: a.uniform_(),
    lambda a, b: a.zero_(),
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.copy_(b.flip(0)),
    lambda a, b: a.mul_(a).clamp_(-2, 2),
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a.cumsum(0),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: (a[1:4].normal_(), a)[1],
    lambda a, b: (a[:, 2].copy_(b[3].clone()), a)[1],
    lambda a, b: a + b.sum().item(),
    lambda a, b: (setattr(a, "data", b), a)[1],
    lambda a, b: (a.numpy().__iadd__(1), a)[1],
    lambda a, b: nn.init.trunc_normal_(a),
    lambda a, b: (torch.manual_seed(1), a)[1],
]


@settings(max_examples=120)
@given(
    program=st.lists(st.tuples(st.sampled_from(STEPS), *[st.integers(0, 3)] * 3), max_size=14),
    order=st.permutations(range(4)),
)
def test_any_program_in_any_order_of_materializing(program, order):
    def build():
        tensors = [torch.rand(6, 6) for _ in range(4)]
        for step, a, b, target in program:
            tensors[target] = step(tensors[a], tensors[b])
        return nn.ModuleList(Built(lambda self, t=t: self.register_buffer("t", t)) for t in tensors)

    expected, model = eager_and_deferred(build)
    for index in order:
        materialize_module(model[index])
    assert differences(expected, model) == []


def test_a_result_whose_strides_were_mispredicted_is_an_error(monkeypatch):
    def transposed(*args):
        result, given = meta_kernels.predict(*args)
        return result.t(), given

    monkeypatch.setattr(recorder, "predict", transposed)
    model = deferred(Built, lambda self: setattr(self, "a", torch.ones(3, 3)))
    with pytest.raises(RuntimeError, match=r"aten\.ones.*was expected to give"):
        materialize_module(model)
