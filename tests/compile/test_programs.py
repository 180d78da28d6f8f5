"""The tracer's C++ programs against eager torch."""

import math
import random

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from trl_explore.functional.ops import look_up
from trl_explore.functional.returns import first_step_return
from trl_explore.runs.compile._traced.lowering import Lowering
from trl_explore.runs.compile._traced.steps import Call, Kernel
from trl_explore.runs.compile._traced.tracing import compile_flat, record

aten = torch.ops.aten
AWKWARD = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    1e-6,
    30.0,
    -100.0,
    100.0,
    math.inf,
    -math.inf,
    math.nan,
]


def steps_of(function, *examples):
    return Lowering(record(function, examples)).steps


def left_to_torch(function, *examples):
    return [str(x.operator) for x in steps_of(function, *examples) if isinstance(x, Call)]


def agrees(function, *inputs, is_native=True, **tolerances):
    """Twice, since a program's memory is kept from one call to the next."""
    compiled = compile_flat(function, inputs)
    for _ in range(2):
        ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
        assert_close(compiled(*ours), list(function(*theirs)), equal_nan=True, **tolerances)
        assert_close(ours, theirs, equal_nan=True, **tolerances)
    if is_native:
        assert left_to_torch(function, *inputs) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float_formulas_agree_on_every_pair_of_awkward_values(dtype):
    unary = "abs asinh ceil cos exp expm1 floor log log1p neg reciprocal relu round rsqrt"
    unary += " sigmoid sign sin sqrt square tanh isnan nan_to_num"
    binary = "add sub mul div maximum minimum eq ne lt le gt ge logical_and logical_or"

    def function(x, y):
        return [
            *(getattr(torch, name)(x) for name in unary.split()),
            *(getattr(torch, name)(x, y) for name in binary.split()),
            *(x.clamp(-1, 2), x.clamp(min=0), x.clamp(max=y), x.clamp(y, y + 1), 2 - x, x**3),
            *(x.add(y, alpha=3), x.where(x > y, 7), x.masked_fill(y > 0, -math.inf), x.bool()),
            *(functional.silu(x), functional.softplus(x, 2, 10), x.clamp(-20, 20).sinh(), x**0.5),
            *(aten.threshold_backward(y, x, 0), aten.sigmoid_backward(y, x), x.abs() ** 0.3),
            *(aten.tanh_backward(y, x), x.addcmul(x, y, value=2), x.nan_to_num(1, 2)),
        ]

    agrees(
        function, *torch.cartesian_prod(*2 * [torch.tensor(AWKWARD, dtype=dtype)]).T.contiguous()
    )


def test_gradients_agree():
    layers = [torch.nn.Linear(5, 9), torch.nn.SiLU(), torch.nn.Linear(9, 9), torch.nn.Softplus()]
    network = torch.nn.Sequential(
        *layers, torch.nn.LayerNorm(9), torch.nn.Linear(9, 4), torch.nn.Tanh()
    )
    table = torch.randn(4, 3, requires_grad=True)

    def function(x, picks):
        y = network(x)
        loss = y.lerp(y.exp(), y.sigmoid())[:, 1:].mean() + y.gather(1, picks).sum() + y[2].sum()
        loss += functional.huber_loss(3 * y, x[:, :4]) + functional.mse_loss(y, x[:, 1:])
        loss += (y.softmax(1) * y.log_softmax(1)).sum() + look_up(table, picks[:, 0]).exp().mean()
        return [loss, *torch.autograd.grad(loss, [table, *network.parameters()])]

    agrees(function, torch.randn(33, 5), torch.randint(4, (33, 6)), atol=2e-4, rtol=1e-4)


def test_integers_wrap_divide_and_promote_as_in_torch():
    def function(x, small, flags, floats):
        return [
            *(
                x * 6364136223846793005 + 1,
                x % 7,
                x // 7,
                ~x,
                x ^ 5,
                x & -4,
                x.abs(),
                x / 2,
                x >> 3,
                x**2,
                small >> 2,
                small.char() % 5,
            ),
            *(small + 200, small - small.T, -small, small > 2.5, small.char(), small * floats),
            *(flags + flags.T, flags * flags.T, ~flags, flags | (x > 0), flags.sum(0), x + flags),
            *(floats.long(), floats.abs().byte(), x.where(flags, 0.5), x == x.float(), x.sign()),
            *(
                floats.view(torch.int32) + 1,
                x.view(torch.int32) * 3,
                floats.double().sum() * floats,
            ),
        ]

    x = torch.tensor([[-(2**62), -8, -7], [0, 2**24 + 1, 2**63 - 1], [1, 6, 7]])
    agrees(
        function,
        x,
        torch.randint(256, (3, 3)).byte(),
        torch.rand(3, 3) < 0.5,
        9 * torch.randn(3, 3),
    )


def test_an_integer_division_by_zero_is_an_error_and_not_a_crash():
    ones = torch.ones(3, dtype=torch.long)
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        compile_flat(lambda x, y: [x % y], [ones, ones])(ones, 0 * ones)


def test_reductions_agree_over_every_choice_of_dimensions():
    def function(x, flags):
        choices = [0, 1, 2, (0, 1), (0, 2), (1, 2), (0, 1, 2)]
        ties = x.round().where(x < 2, torch.nan)
        return [
            *(
                y.sum(dims)
                for y in (x, x.permute(2, 0, 1), x[:, :1].expand(5, 3, 17))
                for dims in choices
            ),
            *(f(dims, keepdim=True) for f in (x.mean, flags.all, flags.any) for dims in choices),
            *(
                x.norm(dim=1),
                x.sum(),
                ties.amax(0),
                flags.long().amin(1),
                flags.all(),
                flags.any(-1),
            ),
            *(ties.amax((0, 2), True), ties.amin(-1), x.max(), ties.min(), x.mT.cumsum(1)),
            *(
                x.std(),
                x.std(1, correction=0, keepdim=True),
                flags.cumsum(-1),
                x.cumsum(0),
                x.softmax(1),
                x.mT.log_softmax(-1),
                x.softmax(-1),
            ),
            *(ties.argmax(1), ties.argmin(0, True), *ties.min(1), *ties.mT.max(-1, True)),
        ]

    agrees(function, torch.randn(5, 3, 17), torch.rand(5, 3, 17) < 0.8)


def test_sums_of_terms_that_are_often_known_to_be_zero_agree():
    def function(reward, ends, table):
        total, discount, last = first_step_return(reward, torch.full_like(reward, 0.9), ends)
        rows, gone = torch.arange(64), last < 7
        picked = [table[rows, last], reward[rows, last], discount.log2(), total]
        return [*picked, (-total.where(gone, 0)).sum(), last.where(gone, 0).sum()]

    agrees(function, torch.rand(64, 20), torch.rand(64, 20) < 0.05, torch.rand(64, 20, 4))


def test_a_long_sum_keeps_its_precision():
    x = torch.full((2**21 + 3, 2), 0.1)
    means = compile_flat(lambda x: [x.mean(0), x.mean()], [x])(x)
    assert_close(means, [x[0], x[0, 0]], rtol=1e-7, atol=0)


def test_looking_up_and_scattering_agree():
    def function(table, rows, columns):
        wide, values = columns.view(1, 3, 1).expand(4, 3, 6), table[:, 2:3]
        one = wide[:, :1]
        changed = table.clone()
        changed[rows[:, 0] - 4, 1:] = table[1, 0]
        changed.transpose(0, 1).index_put_((columns,), table[0, :4], accumulate=True)
        return [
            *(changed, table.scatter_add(1, wide, table), table.clone().scatter_(1, wide, -table)),
            *(table[rows], table[:, columns], table[rows - 4, columns], table[rows, :, columns]),
            *(table[:, columns, rows], table.index_select(-1, columns), table.gather(1, wide)),
            *(functional.embedding(rows, table[:, 1]), table.transpose(0, 2)[columns[:1]]),
            *(table.scatter_add(1, one, values), table.scatter(-2, one, 2), table.roll(2, 1)),
            *(
                table.clone().scatter_(1, one, values),
                table.roll(-4, 0),
                torch.arange(2, 9, 3) * table[0, 0, :3],
            ),
            *(
                functional.pad(table, (2, 1), value=3),
                torch.cat([table, values.long()], 1),
                torch.stack([table, -table], -1),
            ),
        ]

    agrees(function, torch.randn(4, 5, 6), torch.tensor([[3], [0]]), torch.tensor([4, 1, 4]))


@pytest.mark.parametrize("bad", [-6, 5, 2**40])
def test_an_index_out_of_range_is_an_error(bad):
    table, fine = torch.arange(5.0), torch.tensor([0, 4])
    compiled = compile_flat(lambda at: [table[at]], [fine])
    with pytest.raises(IndexError, match="size 5"):
        compiled(torch.tensor([0, bad]))
    assert compiled(fine)[0].tolist() == [0, 4]
    with pytest.raises(IndexError, match="size 5"):
        compile_flat(lambda at: [table.scatter(0, at, 1)], [fine[:1]])(torch.tensor([bad]))


@pytest.mark.parametrize("threads", [1, 2])
def test_products_agree_in_every_layout_and_at_every_edge_of_a_tile(threads):
    torch.set_num_threads(threads)
    sizes = [(1, 1, 1), (7, 3, 2), (6, 128, 64), (13, 129, 17), (9, 40, 33), (300, 260, 70)]

    def function(a, b):
        pairs = [
            (left[:rows, :inner], right[:inner, :columns])
            for rows, inner, columns in sizes
            for left in (a, a.T)
            for right in (b, b.T, b[:1].expand(300, 300))
        ]
        batch = a.view(3, 100, 300).bmm(b.expand(3, 300, 300))
        return [*(x @ y for x, y in pairs), a[::2, ::3] @ b[::3, ::2], batch, b[0].addmm(a, b)]

    agrees(function, torch.randn(300, 300), torch.randn(300, 300), atol=2e-4, rtol=0)


def test_threads_share_large_loops_and_change_no_sum():
    def function(x):
        y = x * 2 + x[0]
        return [y, y.sum(0), y.sum(1), y.sum(), x.view(-1).relu()]

    x = torch.randn(700, 130)
    alone = (compiled := compile_flat(function, [x]))(x)
    torch.set_num_threads(2)
    assert_close(compiled(x), alone, rtol=0, atol=0)
    agrees(function, x, atol=2e-3, rtol=1e-5)


def test_a_chain_of_elementwise_operators_and_its_sum_is_one_loop():
    bias = torch.ones(32)
    steps = steps_of(lambda x: [((x + bias).relu().view(4, 8, 32) * 2).exp()], torch.ones(32, 32))
    assert [len(x.statements) for x in steps if isinstance(x, Kernel)] == [4] == [4] * len(steps)


def test_what_has_no_rule_is_left_to_torch_with_the_same_random_numbers():
    layer = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2), torch.nn.ReLU(), torch.nn.LayerNorm(4))

    def function(x):
        y = layer(x.permute(0, 3, 1, 2)) + torch.randn(4)
        gradients = torch.autograd.grad(y.softmax(1).square().sum(), [*layer.parameters()])
        return [*gradients, y.detach().sort(0)[0][1:].bfloat16() * 2, x[:0].sum(), torch.rand(2)]

    compiled = compile_flat(function, [x := torch.randn(2, 5, 5, 3)])
    ours, theirs = ((torch.manual_seed(1), f(x))[1] for f in (compiled, function))
    assert_close(ours, theirs)


def test_an_lstm_trains():
    lstm = torch.nn.LSTM(3, 4)

    def function(x):
        return torch.autograd.grad(lstm(x)[0].square().sum(), [*lstm.parameters()])

    agrees(function, torch.randn(3, 2, 3), is_native=False)


def test_a_convolution_is_traced_in_the_layout_that_it_runs_in():
    """Otherwise each of its results is copied, and it then runs slower than in eager mode."""
    layer = torch.nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
    images = torch.randn(16, 4, 12, 12)
    (call,) = (x for x in steps_of(lambda x: [layer(x)], images) if isinstance(x, Call))
    assert call.results[0].strides == layer(images).stride() == (800, 1, 80, 8)


def test_constants_keep_their_sign_their_spread_and_a_short_text():
    def function(x):
        clock = torch.zeros(4)
        for _ in range(40):
            clock = clock + 0.1 * (1 - clock)
        return [clock, x / 2**63 * 2**62, x.std(0) == 0]

    agrees(function, torch.full((1024, 4), 0.7))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fft.fft(x).conj().imag,
        lambda x: torch.add(x, x, out=torch.empty(0)),
        lambda x: (x + 1).set_(x * 2),
        lambda x: (x + 1).resize_(9),
        lambda x: setattr(x, "data", x * 2),
    ],
)
def test_what_a_program_could_not_follow_is_refused(function):
    with pytest.raises(RuntimeError, match=r"conjugates|resize|storage|\.data"):
        compile_flat(lambda x: [function(x)], [torch.ones(4)])


def test_results_are_new_tensors_and_a_held_one_is_followed_into_shared_memory():
    held = torch.zeros(8)[2:]
    compiled = compile_flat(lambda x: [held.add_(x)[1:], x], [x := torch.ones(6)])
    first = compiled(x)
    held.share_memory_()
    assert compiled(torch.arange(12.0)[6:])[0].tolist() == [8, 9, 10, 11, 12]
    assert first[0].tolist() == [1] * 5 and held[0] == 7 and first[1] is not x


def random_result(chance, x, y):
    at, y_alone = chance.randrange(5), chance.choice([y.clone(), y * 1])
    operations = [
        lambda: (x - y).tanh(),
        lambda: x * y.sum(at % 2, keepdim=True).sin(),
        lambda: x - y.amax(at % 2) / 2,
        lambda: x.add_(y_alone, alpha=0.5),
        lambda: (x[at].copy_(y_alone[:, at]), x)[1],
        lambda: (x[1:].mul_(y_alone[:-1].cos()), y)[1],
        lambda: (x[:3].sub_(x[3:]), x)[1],
        lambda: (x[:, at].zero_(), x + 1)[1],
        lambda: torch.full_like(x, at),
        lambda: (x.reshape(4, 9) + y[at, at]).reshape(6, 6),
        lambda: torch.cat([x[:2], y[2:]]),
        lambda: x[torch.arange(6) * at % 6],
        lambda: x.cumsum(at % 2) / 4,
        lambda: x.index_fill_(0, torch.arange(1), 1),
        lambda: x.scatter_add_(1, (y > 0).long(), y_alone.sin()),
        lambda: (x @ y).tanh(),
    ]
    return chance.choice(operations)()


def random_function(seed):
    """Return a function of views, changes in place and sums, which a wrong fusion would spoil."""

    def function(*given):
        chance, values = random.Random(seed), list(given)
        for _ in range(60):
            pair = chance.choices(values, k=2)
            values.append(random_result(chance, *(chance.choice([x, x.T]) for x in pair)))
        return chance.sample(values, 12)

    return function


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_agree(seed):
    agrees(random_function(seed), *[torch.randn(6, 6).double() for _ in range(3)], is_native=False)
