import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from trl_explore.modules import scan as loops
from trl_explore.modules.scan import scan, steps_compiled_with


class Recurrence(loops.LoopOwner):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.register_buffer("gain", torch.ones(1))

    def step(self, state, now):
        return [(self.gain * self.layer(state[0]) + now[0]).tanh()]

    def forward(self, first, inputs):
        self.gain.mul_(0.9)  # The loop must see a change that the graph has not written back yet.
        return scan(self.step, [first.sin()], [inputs.cos()], owner=self, unroll=2)[0]


@pytest.fixture(autouse=True)
def _quick_steps():
    with steps_compiled_with(backend="aot_eager"):
        yield


def problem():
    eager = Recurrence()
    inputs = [torch.randn(2, 3, requires_grad=True), torch.randn(2, 5, 3, requires_grad=True)]
    return eager, copy.deepcopy(eager), inputs


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def gradients(output, module, inputs, **options):
    return torch.autograd.grad(output.square().sum(), [*module.parameters(), *inputs], **options)


def test_a_second_backward_pass_gives_the_same_gradients():
    eager, twin, inputs = problem()
    expected = gradients(eager(*inputs), eager, inputs)
    with torch._functorch.config.patch(donated_buffer=False):
        output = compiled(twin)(*inputs)
        for _ in range(2):
            assert_close(gradients(output, twin, inputs, retain_graph=True), expected)


def test_two_modules_of_one_class_keep_their_own_loops_and_tapes():
    first, _, inputs = problem()
    modules = [first, Recurrence()]
    twins = copy.deepcopy(modules)
    outputs = [compiled(twin)(*inputs) for twin in twins]
    for module, twin, output in zip(modules, twins, outputs, strict=True):
        assert_close(gradients(output, twin, inputs), gradients(module(*inputs), module, inputs))


def test_it_reads_the_weights_of_a_functional_call():
    eager, twin, inputs = problem()
    other = {name: 2 * x for name, x in eager.named_parameters()}
    call = compiled(lambda: torch.func.functional_call(twin, other, tuple(inputs)))
    assert_close(call(), torch.func.functional_call(eager, other, tuple(inputs)))


def test_no_tape_outlasts_its_output():
    _, twin, inputs = problem()
    gc.collect()
    before, function = len(loops._tapes), compiled(twin)
    function(*inputs)
    output = function(*inputs)
    gc.collect()
    assert len(loops._tapes) == before + 1
    del output
    with torch.no_grad():
        function(*inputs)
    assert len(loops._tapes) == before


def test_a_step_that_the_default_back_end_cannot_compile_runs_as_it_is(monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(loops, "compile_apart", lambda step, **_: no_compiler)
    loops._step_options.set(None)
    eager, twin, inputs = problem()
    with pytest.warns(RuntimeWarning, match="runs uncompiled: no C"):
        assert_close(compiled(twin)(*inputs), eager(*inputs))


def test_the_batch_size_and_the_length_may_change():
    eager, twin, _ = problem()
    function = compiled(twin)
    for rows, steps in ((2, 5), (3, 5), (4, 6), (5, 7)):
        inputs = [
            torch.randn(rows, 3).requires_grad_(),
            torch.randn(rows, steps, 3).requires_grad_(),
        ]
        expected = gradients(eager(*inputs), eager, inputs)
        assert_close(gradients(function(*inputs), twin, inputs), expected)


def test_one_graph_serves_every_module_of_a_kind_and_keeps_none_alive():
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(3):
            eager, twin, inputs = problem()
            assert_close(compiled(twin)(*inputs), eager(*inputs))
    watched = weakref.ref(twin)
    del twin
    gc.collect()
    assert watched() is None


def test_a_step_that_changes_a_buffer_is_refused():
    class Counting(Recurrence):
        def step(self, state, now):
            self.gain.add_(1)
            return [state[0] + now[0]]

    with pytest.raises(RuntimeError, match="step changes gain"):
        compiled(Counting())(*problem()[2])
