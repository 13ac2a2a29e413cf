import ast
import inspect

import pytest
import torch

import fusewright as fw
from fusewright.extensions import register_backend
from fusewright.ops.case import Draw
from fusewright.ops.cases import CASES

PUBLIC = {case.op: case for case in reversed(CASES) if case.use == "test" and case.op in fw.__all__}
x = torch.ones(2, 4)


@pytest.fixture
def register():
    removals = []
    yield lambda *args, **options: removals.append(register_backend(*args, **options))
    for remove in removals:
        remove()


@pytest.mark.parametrize("case", PUBLIC.values(), ids=PUBLIC.keys())
def test_every_public_op_hands_over_its_own_arguments(case, register):
    arguments = {**case.inputs(Draw(torch.device("cpu"), torch.float32)), **case.options}
    register(case.function, "mine", inspect.signature(case.function).bind)
    wanted = inspect.signature(case.function).bind(**arguments)
    wanted.apply_defaults()
    found = case.function(**arguments).arguments
    assert found.keys() == wanted.arguments.keys()
    assert all(found[name] is value for name, value in wanted.arguments.items())
    assert fw.explain(case.function, **arguments).backend == "mine"
    # Two arguments that were left at one default could be swapped unseen above.
    tuples = [node for node in ast.walk(ast.parse(inspect.getsource(case.function))) if isinstance(node, ast.Tuple)]
    assert list(found) in [[ast.unparse(element) for element in node.elts] for node in tuples]


def test_priority_refusal_forcing_and_removal(register):
    register(fw.swiglu, "low", lambda gate, up: "low", priority=-1)
    remove = register_backend(fw.swiglu, "high", lambda gate, up: "high", refusal=lambda _, up: up is None and "no up")
    assert fw.swiglu(x, x) == "high" and fw.swiglu(x).shape == (2, 2)
    assert fw.explain(fw.swiglu, x).reasons["high"] == "no up"
    with fw.use_backend("low"):
        assert fw.swiglu(x, x) == "low" and fw.geglu(x, x).shape == (2, 4)
    with fw.use_backend("high"), pytest.raises(fw.BackendError, match="not high: no up"):
        fw.swiglu(x)
    with pytest.raises(ValueError, match="up has shape"):
        fw.swiglu(x, x.T)
    remove()
    assert fw.swiglu(x, x).shape == (2, 4)
    with pytest.raises(ValueError, match="the backend is 'high'"), fw.use_backend("high"):
        pass


def test_an_option_that_the_function_does_not_name_is_refused(register):
    register(fw.rms_norm, "mine", lambda x, weight, eps: eps)
    assert fw.rms_norm(x, eps=0.5, offset=0) == fw.nn.RMSNorm(4, eps=0.5)(x) == 0.5
    assert fw.explain(fw.rms_norm, x, gate=x).reasons["mine"] == "it has no option gate"


def test_a_function_that_returns_nothing_is_an_error(register):
    register(fw.swiglu, "mine", lambda gate, up: None)
    with pytest.raises(TypeError, match="mine backend of swiglu returned None"):
        fw.swiglu(x)


def test_compiles_as_one_graph(register):
    register(fw.rms_norm, "mine", lambda x, weight, eps: x + eps, refusal=lambda x, weight: weight is not None and "no")
    torch.compiler.reset()
    both = torch.compile(lambda x: (fw.rms_norm(x, eps=2.0), fw.rms_norm(x, x[0])), fullgraph=True, backend="eager")
    assert [result.mean().item() for result in both(x)] == pytest.approx([3, 1])


@pytest.mark.parametrize("case", PUBLIC.values(), ids=PUBLIC.keys())
def test_a_backend_that_refuses_leaves_each_op_compilable(case, register, device):
    register(case.function, "mine", lambda *args: None, refusal=lambda *args: "never")
    inputs = case.inputs(Draw(device, torch.float32))
    torch.compiler.reset()
    compiled = torch.compile(lambda: case.function(**inputs, **case.options), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(), case.function(**inputs, **case.options))


@pytest.mark.parametrize(
    ("args", "kind", "message"),
    [
        ((torch.rms_norm, "mine", print), TypeError, "public ops"),
        (("rms_norm", "mine", print), TypeError, "public ops"),
        ((fw.rms_norm, "triton", print), ValueError, "is taken"),
        ((fw.rms_norm, "My Kernel", print), ValueError, "lower-case"),
        ((fw.rms_norm, "mine", lambda x: x), TypeError, r"function must take \(x, weight\)"),
        ((fw.rms_norm, "mine", lambda x, weight, epsilon: x), TypeError, "epsilon"),
    ],
)
def test_bad_registration_changes_nothing(args, kind, message):
    with pytest.raises(kind, match=message):
        register_backend(*args)
    assert list(fw.explain(fw.rms_norm, x).reasons) == ["triton"]
