"""Layers replayed from CUDA graphs, against transformers' own code. Without a GPU, a tape stands in for the graphs."""

import copy
import functools
import gc
import pickle
import random
import sys
import weakref
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

import fusewright as fw
from fusewright.hf.sublayers import replay as policy
from fusewright.hf.sublayers import uncompiled
from fusewright.runtime import carried, graphs, late_products, replay
from fusewright.runtime.device import synchronize
from fusewright.runtime.memory import held_bytes
from tests.support import taped_graphs
from tests.support.models import assert_same_step, make_batch, step, tiny, twins

pytestmark = pytest.mark.filterwarnings("error:fusewright runs a layer without")
LAYERS = 3


class Pair:
    """A stock model and its patched twin, which take the same steps on new tokens each time."""

    def __init__(self, device, model_type="llama", models=None, **overrides):
        self.models = self.stock, self.patched = models or twins(
            model_type, device, num_hidden_layers=LAYERS, **overrides
        )
        self.device, self.seed = device, 0

    def batch(self, tokens=16):
        self.seed += 1
        batch = make_batch(self.device, self.seed)
        return batch | {name: batch[name][:, :tokens].contiguous() for name in ("input_ids", "labels")}

    def step(self, run=None, tokens=16, tolerance=2e-4, **extra):
        """Checks one step, changes the weights, and returns how many layers were replayed."""
        batch, run, calls, stock = self.batch(tokens) | extra, run or step, [], replay.Recording.run
        with mock.patch.object(replay.Recording, "run", lambda *args: calls.append(1) or stock(*args)):
            found = run(self.patched, batch)
        assert_same_step(found, run(self.stock, batch), tolerance)
        with torch.no_grad():
            for model in self.models:
                for parameter in model.parameters():
                    parameter.mul_(1.05)
        return len(calls)

    def warm(self, **options):
        assert [self.step(**options) for _ in range(4)] == [0, 0, LAYERS, LAYERS]
        return self


def gradients(model, loss):
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}


@pytest.fixture(autouse=True)
def recorder(device):
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(late_products, "LEAST_ELEMENTS", 0))
        if device.type == "cpu":
            taped_graphs.install(stack)
        else:
            stack.enter_context(mock.patch.object(graphs, "has_room", bool))  # other tests share the GPU
        yield
    policy._release()


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "gemma", "phi3"])
def test_the_third_equal_step_is_replayed(model_type, device):
    pair = Pair(device, model_type)
    replays = 0 if model_type == "phi3" else LAYERS  # its attention is not fused whole
    assert [pair.step() for _ in range(5)] == [0, 0, replays, replays, replays]


def test_a_product_that_is_put_off_joins_the_graphs_own_gradient(device):
    class Project(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight.T

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            assert late_products.put_off([weight], dy.T, x.clone())
            return dy @ weight, None

    def function(inputs, weights, project=Project.apply):
        return project(project(inputs[0], weights[0]), weights[1]) @ weights[0]

    x, *weights = leaves = [torch.randn(8, 8, device=device, requires_grad=True) for _ in range(3)]
    recording = replay.Recording(function, [x], weights, replay.Pools())
    for _ in range(2):
        x.data.normal_()
        results = recording.run(function, [x], weights), function([x], weights, torch.nn.functional.linear)
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), leaves) for y in results], rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("least", "late"), [(0, 3 * LAYERS), (2**22, 0)])
@pytest.mark.parametrize("shared", [False, True])
def test_large_weight_gradients_are_computed_after_the_graph(least, late, shared, device):
    pair, add_to = Pair(device, attention_bias=True, mlp_bias=True), late_products.Product.add_to
    for model in pair.models if shared else ():
        layer = model.model.layers[0]
        layer.mlp.up_proj.weight, layer.self_attn.o_proj.weight = (
            layer.mlp.gate_proj.weight,
            layer.self_attn.q_proj.weight,
        )
    with mock.patch.object(late_products, "LEAST_ELEMENTS", least):
        pair.warm()
    with mock.patch.object(late_products.Product, "add_to", autospec=True, side_effect=add_to) as spy:
        assert pair.step() == LAYERS
    assert spy.call_count == late


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_bfloat16_at_the_sizes_of_the_native_kernels(model_type, device):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 64, "num_hidden_layers": LAYERS}
    eager = tiny(model_type, device, **sizes).bfloat16()
    patched = copy.deepcopy(eager)
    fw.patch(eager, graphs=False), fw.patch(patched)
    pair = Pair(device, models=(eager, patched))
    for replays in (0, 0, LAYERS, LAYERS, LAYERS):
        ids = torch.randint(250, (2, 1024), device=device)
        assert pair.step(input_ids=ids, labels=ids, tolerance=0.01) == replays


def test_stacked_weights_are_carried_to_the_backward_graph_alone(device):
    class Project(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *weights):
            ctx.save_for_backward(*weights)
            return x @ carried.keep(stack, weights).T

        @staticmethod
        def backward(ctx, dy):
            return dy @ carried.reuse(stack, ctx.saved_tensors), None, None

    def function(inputs, weights):
        return Project.apply(Project.apply(inputs[0], *weights), *weights[::-1])

    stack, x = mock.Mock(side_effect=torch.cat), torch.randn(8, 8, device=device, requires_grad=True)
    weights = [torch.randn(4, 8, device=device) for _ in range(2)]
    recording = replay.Recording(function, [x], weights, replay.Pools())
    assert stack.call_count == 2
    for _ in range(2):
        weights[0].normal_()
        results = recording.run(function, [x], weights), function([x], weights)
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), x) for y in results], rtol=1e-4, atol=1e-4)
    assert stack.call_count == 2 + 2 * 4


def test_what_custom_functions_save_is_kept(device):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(2 * x)
            return x * x

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0]

    def fourth_power(inputs, parameters):
        return Square.apply(Square.apply(inputs[0]))

    x, pools = torch.linspace(0.9, 1.1, 64, device=device).requires_grad_(), replay.Pools()
    first, second = (replay.Recording(fourth_power, [x], [], pools) for _ in range(2))
    second.run(fourth_power, [first.run(fourth_power, [x], [])], []).sum().backward()
    torch.testing.assert_close(x.grad, 16 * x.detach() ** 15)


def test_autocast_reads_the_weights_afresh(device):
    def run(model, batch):
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        return gradients(model, loss)

    pair = Pair(device).warm(run=run, tolerance=0.06)
    assert [pair.step(run, tolerance=0.06) for _ in range(4)] == [LAYERS] * 4
    assert pair.step() == 0


@pytest.mark.gpu
def test_a_gradient_scaler_skips_a_replayed_step_that_overflows(device):
    def run(model, batch, scale=256.0):
        model.zero_grad()
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0), torch.amp.GradScaler(init_scale=scale)
        with torch.autocast(device.type, torch.float16):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update()
        scales.append(scaler.get_scale() / scale)
        return gradients(model, loss)

    pair, scales = Pair(device), []
    pair.warm(run=run, tolerance=0.02)
    run(pair.patched, pair.batch(), 2.0**60)
    assert pair.step(run, tolerance=0.02) == LAYERS
    assert scales == [1] * 8 + [0.5, 1, 1]


def test_lora(device):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    stock = get_peft_model(tiny("llama", device, num_hidden_layers=LAYERS), config)
    patched = copy.deepcopy(stock)
    fw.patch(patched)
    pair = Pair(device, models=(stock, patched)).warm()
    for model in pair.models:
        model.base_model.model.model.layers[0].mlp.up_proj.scaling["default"] = 7.0
    assert pair.step() == 0


def test_the_positions_are_an_input(device):
    pair = Pair(device).warm()
    assert pair.step(position_ids=torch.arange(16, device=device)[None] + 9) == LAYERS
    assert pair.step(position_ids=torch.arange(16, device=device)[None] % 5) == 0  # packed, so there is a mask


@pytest.mark.parametrize("order", ["together", "first", "second"])
def test_two_forward_passes_before_any_backward_pass(order, device):
    def run(model, batch):
        model.zero_grad()
        losses = [model(**batch).loss, model(**make_batch(device, 99)).loss]
        for loss in {"together": [sum(losses)], "first": losses, "second": losses[::-1]}[order]:
            loss.backward()
        return gradients(model, sum(losses))

    pair = Pair(device).warm()
    assert [pair.step(run), pair.step(run), pair.step()] == [LAYERS] * 3


@pytest.mark.parametrize(("order", "replays"), [((0, 2, 1), 2), ((0, 1, 1), 2), ((0, 1, 0), 2), ((1, 0, 1), 1)])
def test_layers_in_another_order_and_twice(order, replays, device):
    pair = Pair(device).warm()
    for model in pair.models:
        model.model.layers = torch.nn.ModuleList([model.model.layers[index] for index in order])
    assert pair.step() == replays


def test_an_order_that_varies_is_recorded_at_most_twice(device):
    pair, shuffler = Pair(device), random.Random(0)
    stacks = [list(model.model.layers) for model in pair.models]
    with mock.patch.object(replay, "Pools", side_effect=replay.Pools) as pools:
        for _ in range(40):
            order = shuffler.sample(range(LAYERS), LAYERS)
            for model, layers in zip(pair.models, stacks, strict=True):
                model.model.layers = torch.nn.ModuleList([layers[index] for index in order])
            replays = pair.step(tolerance=2e-3)
    assert pools.call_count <= 2 and replays


def test_a_table_that_is_written_to_between_the_layers(device):
    def halve(layer, args, kwargs):
        cos = kwargs["position_embeddings"][0]
        cos.data = cos / 2  # no version counts this

    pair = Pair(device)
    for model in pair.models:
        model.model.layers[1].register_forward_pre_hook(halve, with_kwargs=True)
    assert pair.warm().step() == LAYERS


def test_a_retained_graph_outlasts_other_steps(device):
    def run(model, batch):
        loss = model(**batch).loss
        loss.backward(retain_graph=True)
        step(model, make_batch(device, 99))
        step(model, make_batch(device, 98) | {"attention_mask": torch.arange(16, device=device).expand(2, 16) < 9})
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return gradients(model, loss)

    assert Pair(device).warm().step(run) == LAYERS


def test_gradients_accumulate_and_results_stay(device):
    kept = {}

    def run(model, batch):
        model.zero_grad()
        states = [model.model(make_batch(device, seed)["input_ids"], use_cache=False)[0].detach() for seed in (1, 2)]
        for seed in range(3):
            (loss := model(**make_batch(device, seed)).loss).backward()
        kept[model] = [states, {name: p.grad for name, p in model.named_parameters()}]
        return gradients(model, loss)

    pair = Pair(device).warm()
    assert pair.step(run) == 5 * LAYERS
    pair.step()
    torch.testing.assert_close(kept[pair.patched], kept[pair.stock], rtol=1e-3, atol=1e-4)


def _replace_weight(layer):
    layer.mlp.up_proj.weight = torch.nn.Parameter(layer.mlp.up_proj.weight.detach() * 2)


CHANGES = {
    "a setting": lambda layer: setattr(layer.self_attn, "scaling", 3.0),
    "a weight": _replace_weight,
    "a weight's memory": lambda layer: setattr(layer.mlp.up_proj.weight, "data", layer.mlp.up_proj.weight.data * 2),
    "a weight's layout": lambda layer: setattr(layer.self_attn.o_proj.weight, "data", layer.self_attn.o_proj.weight.T),
    "frozen": lambda layer: layer.input_layernorm.requires_grad_(False),
    "a hook": lambda layer: layer.mlp.down_proj.register_forward_hook(lambda module, args, y: y * 3),
    "a pre-hook": lambda layer: layer.mlp.register_forward_pre_hook(lambda module, args: args[0] * 3),
    "a child": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
    "dropout": lambda layer: setattr(layer.self_attn, "attention_dropout", 0.5),
    "the config": lambda layer: setattr(layer.self_attn.config, "_attn_implementation", "eager"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_layer_is_seen(change, device):
    pair = Pair(device).warm()
    for model in pair.models:
        CHANGES[change](model.model.layers[0])
    replays = [pair.step() for _ in range(6)]
    wanted = 0 if change == "the config" else LAYERS - (change in ("a hook", "a pre-hook", "dropout"))
    assert (replays[0], replays[-1]) == (0, wanted)


@pytest.mark.parametrize("index", range(LAYERS))
def test_every_layer_is_replayed_again_after_a_change_to_any(index, device):
    pair = Pair(device).warm()
    for model in pair.models:
        CHANGES["a setting"](model.model.layers[index])
    assert [pair.step() for _ in range(6)] == [index, 0, 0, 0, LAYERS, LAYERS]


@pytest.mark.parametrize("index", [0, 1])
def test_a_layer_that_is_recorded_late_does_not_hold_up_the_later_ones(index, device):
    pair = Pair(device)
    hook = pair.patched.model.layers[index].mlp.register_forward_hook(lambda *args: None)
    assert [pair.step() for _ in range(3)] == [0, 0, LAYERS - 1]
    hook.remove()
    assert [pair.step() for _ in range(11)][-2:] == [LAYERS] * 2


def test_a_second_layer_that_is_recorded_late_does_not_either(device, monkeypatch):
    monkeypatch.setattr(policy, "_PAID", 2)
    pair = Pair(device)
    hooks = [pair.patched.model.layers[index].mlp.register_forward_hook(lambda *args: None) for index in (1, 0)]
    assert [pair.step() for _ in range(3)][-1] == LAYERS - 2
    for hook, wanted in zip(hooks, (LAYERS - 1, LAYERS), strict=True):
        hook.remove()
        assert [pair.step(tolerance=2e-3) for _ in range(12)][-2:] == [wanted] * 2


def test_weights_that_move_between_the_passes(device):
    def run(model, batch):
        model.zero_grad()
        loss = model(**batch).loss
        if model is pair.patched:
            for parameter in model.model.layers.parameters():
                old, parameter.data = parameter.data, parameter.data.clone()
                old.fill_(torch.nan)
        loss.backward()
        return gradients(model, loss)

    pair = Pair(device).warm()
    assert pair.step(run) == LAYERS


def test_weights_that_move_while_a_setting_changes_are_refused(device):
    model = Pair(device).warm().patched
    loss, attention = model(**make_batch(device)).loss, model.model.layers[0].self_attn
    attention.scaling, attention.o_proj.weight.data = 3.0, attention.o_proj.weight.data.clone()
    with pytest.raises(RuntimeError, match="graphs=False"):
        loss.backward()


def test_a_layer_with_an_unused_parameter_runs_as_usual(device):
    pair = Pair(device)
    for model in pair.models:
        model.model.layers[0].spare = torch.nn.Parameter(torch.ones(4, device=device))
    assert [pair.step() for _ in range(4)] == [0, 0, LAYERS - 1, LAYERS - 1]


def test_another_adapter_chosen_between_the_passes(device):
    from peft import LoraConfig, get_peft_model

    def run(model, batch):
        model.zero_grad()
        first = model(**batch).loss
        model.set_adapter("other")  # it freezes the first
        (loss := first + model(**batch).loss).backward()
        return gradients(model, loss)

    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    stock = get_peft_model(tiny("llama", device, num_hidden_layers=LAYERS), config)
    stock.add_adapter("other", config)
    patched = copy.deepcopy(stock)
    fw.patch(patched)
    assert Pair(device, models=(stock, patched)).warm().step(run) == LAYERS


def test_a_layer_that_holds_no_weights_when_it_is_called(device):
    """As under ZeRO-3, and in a replica of `nn.DataParallel`."""
    pair = Pair(device)
    for module in pair.patched.model.layers.modules():
        for weight in module.parameters(recurse=False):
            whole, weight.data = weight.data, weight.new_empty(0)
            module.register_forward_pre_hook(lambda module, args, whole=whole: setattr(module.weight, "data", whole))
    assert [pair.step() for _ in range(4)] == [0] * 4


def test_misuse_raises_as_it_does_without_graphs(device):
    model = Pair(device).warm().patched
    loss = model.model(make_batch(device)["input_ids"], use_cache=False)[0].sum()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(loss, model.model.embed_tokens.weight, create_graph=True)
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_hook_on_a_weight_runs_once_a_step(device):
    pair, calls = Pair(device), []
    pair.patched.model.layers[0].mlp.up_proj.weight.register_hook(lambda grad: calls.append(1))
    pair.warm()
    assert len(calls) == 4


@pytest.mark.parametrize("how", ["graphs=False", "large", "cache", "padding", "checkpoint", "reentrant", "own code"])
def test_what_is_never_replayed(how, device, monkeypatch):
    pair, extra = Pair(device), {}
    if how == "graphs=False":
        fw.unpatch(pair.patched), fw.patch(pair.patched, graphs=False)
    elif how == "large":
        monkeypatch.setattr(policy, "MOST_WORK", 1000)
    elif how == "cache":
        extra = {"use_cache": True}
    elif how == "padding":
        extra = {"attention_mask": torch.arange(16, device=device).expand(2, 16) < 12}
    elif how == "own code":
        for layer in pair.patched.model.layers:
            layer.mlp.__class__ = type("Mine", (type(layer.mlp),), {})
    else:
        pair.patched.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    assert [pair.step(**extra) for _ in range(4)] == [0] * 4


def test_shapes_that_keep_changing_are_recorded_ever_more_rarely(device):
    pair = Pair(device)
    runs = [[pair.step(tokens=tokens) for _ in range(5)].count(LAYERS) for tokens in (16, 8, 16)]
    assert runs == [3, 1, 0]


@pytest.mark.parametrize("how", ["del", "unpatch", "evaluate"])
def test_the_graphs_are_freed_without_the_collector(how, device):
    pair = Pair(device).warm()
    recordings = [weakref.ref(holder.recording) for holder in policy._holders]
    gc.collect()
    gc.disable()
    try:
        if how == "del":
            del pair
        elif how == "unpatch":
            fw.unpatch(pair.patched)
        else:
            with torch.no_grad():
                pair.patched(**make_batch(device))
        assert [recording() for recording in recordings] == [None] * LAYERS
    finally:
        gc.enable()


def test_dropped_graphs_give_their_memory_back_before_the_next_are_recorded(device):
    pair = Pair(device).warm()
    with torch.no_grad():
        pair.patched(**make_batch(device))
    with mock.patch.object(torch.cuda, "empty_cache", side_effect=torch.cuda.empty_cache) as empty_cache:
        assert [pair.step() for _ in range(6)][-1] == LAYERS
    assert empty_cache.call_count == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_makes_its_own_graphs(duplicate, device):
    first = Pair(device).warm()
    second = Pair(device, models=[duplicate(model) for model in first.models]).warm()
    assert [first.step(), second.step(), first.step()] == [LAYERS] * 3


def test_a_failed_recording_warns_and_training_goes_on(device):
    def fail(y, leaves, dy):
        calls.append(1)
        if len(calls) == 2:  # the first is the rehearsal
            raise torch.OutOfMemoryError("no room")
        return backward(y, leaves, dy)

    pair, calls, backward = Pair(device), [], replay._backward
    with mock.patch.object(replay, "_backward", fail), pytest.warns(UserWarning, match="without CUDA graphs.*no room"):
        assert [pair.step() for _ in range(4)] == [0, 0, LAYERS - 1, LAYERS - 1]


@pytest.mark.gpu
def test_code_that_waits_for_the_gpu_is_not_recorded(device):
    x = torch.ones(4, device=device)
    assert graphs.can_record(lambda: x.sum() is not None, device)
    assert not graphs.can_record(lambda: bool(x.sum()), device)


@pytest.mark.gpu
def test_the_memory_returns_and_freed_workspaces_do_no_harm(device):
    def held():
        gc.collect(), torch.cuda.empty_cache()
        return held_bytes(device)

    Pair(device).warm()
    before, pair = held(), Pair(device).warm()
    torch._C._cuda_clearCublasWorkspaces()
    held()
    assert pair.step() == LAYERS
    del pair
    assert held() <= before


@pytest.mark.gpu
def test_evaluations_leave_no_dead_pools(device, monkeypatch):
    monkeypatch.setattr(policy, "_PAID", 0)
    pair, pools = Pair(device), []
    for _ in range(3):
        pair.warm()
        pools.append(len({segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}))
        with torch.no_grad():
            pair.patched(**make_batch(device))
    assert pools[2] <= pools[1]


@pytest.mark.gpu
def test_a_caller_can_still_capture_the_whole_step(device):
    pair = Pair(device).warm()
    batch, side, graph = pair.batch(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(pair.patched, batch)
    pair.patched.zero_grad()
    with torch.cuda.graph(graph, stream=side):
        (loss := pair.patched(**batch).loss).backward()
    graph.replay()
    assert_same_step(gradients(pair.patched, loss), step(pair.stock, batch))


@pytest.mark.gpu
def test_compiled_layers_are_replayed(device):
    pair = Pair(device, max_position_embeddings=2048)
    for layer in pair.patched.model.layers:
        layer.compile()
    ids = torch.randint(250, (2, 1024), device=device)
    assert [pair.step(input_ids=ids, labels=ids) for _ in range(4)] == [0, 0, LAYERS, LAYERS]


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_compiling_eight_layers_adds_no_operator_and_no_python_call(model_type, replayed, device, monkeypatch):
    def work():
        """The step's operators and kernels, and its number of Python calls."""
        for _ in range(4):
            step(model, batch)
        with torch.profiler.profile() as profile:
            step(model, batch)
            synchronize(device)
        events = []
        gc.disable()  # a collection may call Python
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            step(model, batch)
        finally:
            sys.setprofile(None)
            gc.enable()
        names = [event.name for event in profile.events() if "::" in event.name or event.device_type.name == "CUDA"]
        return Counter(names), events.count("call")

    torch.compiler.reset()
    monkeypatch.setattr(uncompiled, "is_large", lambda x: True)
    # Each compiled layer saves a call. The loss and Dynamo's hook in `nn.Module.__init__` add seven to the step.
    kinds = {"layer_types": ["full_attention"] * 8} if model_type == "qwen3" else {}
    model, batch = tiny(model_type, device, num_hidden_layers=8, **kinds), make_batch(device)
    fw.patch(model, graphs=replayed)
    operators, calls = work()
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)
    found = work()
    assert found[0] == operators and found[1] <= calls
    assert ("autograd::engine::evaluate_function: ReplayedBackward" in operators) == replayed


def _wrap_forward(layer):
    inner = layer.forward
    layer.forward = lambda *args, **kwargs: 3 * inner(*args, **kwargs)


def _decorate_class(layer):
    inner = type(layer).forward
    forward = functools.wraps(inner)(lambda *args, **kwargs: 3 * inner(*args, **kwargs))
    layer.__class__ = type("Tripled", (type(layer),), {"forward": forward, "__module__": inner.__module__})


AROUND = {
    "a wrapper": _wrap_forward,
    "a decorator": _decorate_class,
    "a hook": lambda layer: layer.register_forward_hook(lambda module, args, y: 3 * y),
    "a setting": CHANGES["a setting"],
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", AROUND)
def test_a_replay_skips_nothing_around_the_layer(change, compiled, device, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(uncompiled, "is_large", lambda x: True)
    pair = Pair(device)
    for layer in pair.patched.model.layers if compiled else ():
        layer.compile(backend="aot_eager")
    pair.warm()
    for model in pair.models:
        AROUND[change](model.model.layers[1])
    assert [pair.step() for _ in range(8)][-1] >= LAYERS - 1
