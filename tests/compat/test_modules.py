import copy
import importlib
import json
import pickle
import struct

import pytest
import torch

import flowcompat as flow

needs_no_gpu = pytest.mark.skipif(flow.cuda.is_available(), reason="there is a GPU")


def test_compiled_module_wraps_the_original_as_torch_does():
    layer, x = flow.nn.Linear(2, 3), flow.ones(2)
    compiled = flow.compile(layer, mode="max-autotune")
    assert flow.equal(compiled(x), layer(x)) and compiled.in_features == 2
    assert list(compiled.state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]
    compiled.note = "set through the wrapper"
    assert layer.note and not compiled.eval().training and not layer.training and layer.train() and compiled.training
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert isinstance(twin, flow._dynamo.OptimizedModule) and flow.equal(twin(x), layer(x))


def test_compile_as_a_decorator():
    @flow.compile(dynamic=True)
    @flow.compiler.disable(recursive=False)
    def double(x):
        return 2 * x

    assert double(2) == 4 and double.__name__ == "double"
    with pytest.raises(RuntimeError, match="Unrecognized mode"):
        flow.compile(double, mode="fast")
    with pytest.raises(NotImplementedError, match="custom backend"):
        flow.compile(double, backend=print)


def test_scripted_code_is_its_python():
    class Doubler(flow.jit.ScriptModule):
        @flow.jit.script_method
        @flow.jit.ignore(drop=True)
        def forward(self, x):
            return 2 * x

    assert flow.jit.trace(flow.jit.script(Doubler()), 1)(4) == 8
    assert flow.jit.wait(flow.jit.fork(pow, 2, 3).then(lambda done: done.value() + 1)) == 9


@pytest.mark.parametrize("kind", [list[int], dict[str, list[int]], tuple[int, str], int])
@pytest.mark.parametrize("value", [[1], ["a"], {"a": [1]}, {"a": ["b"]}, (1, "a"), (1, 2), 1])
def test_jit_isinstance(value, kind):
    assert flow.jit.isinstance(value, kind) == torch.jit.isinstance(value, kind)


@needs_no_gpu
@pytest.mark.parametrize("name", ["current_device", "get_device_name", "synchronize", "mem_get_info", "Stream"])
def test_asking_for_a_missing_gpu_says_why(name):
    with pytest.raises(RuntimeError, match="CUDA is not available: CuPy"):
        getattr(flow.cuda, name)()


@needs_no_gpu
def test_calls_that_need_no_gpu():
    flow.cuda.manual_seed_all(0)
    flow.cuda.empty_cache()
    with flow.cuda.device_of(flow.ones(1)), flow.cuda.stream(None):
        assert flow.cuda.device_count() == flow.cuda.max_memory_allocated() == 0
    assert flow.cuda.get_rng_state_all() == [] and flow.accelerator.current_accelerator() is None


def test_backend_switches_are_restored():
    cudnn, cuda = flow.backends.cudnn, flow.backends.cuda
    with cudnn.flags(deterministic=True), cuda.sdp_kernel(enable_math=False):
        assert (cudnn.enabled, cudnn.deterministic, cuda.math_sdp_enabled()) == (False, True, False)
    assert (cudnn.enabled, cudnn.deterministic, cuda.math_sdp_enabled()) == (True, False, True)


def test_profile_records_ops_inside_ranges(tmp_path):
    x = flow.ones(2, 3)
    with flow.profiler.profile(record_shapes=True) as profile, flow.profiler.record_function("outer"):
        x.exp().exp()
    outer, exp = profile.key_averages(group_by_input_shape=True)
    assert (outer.key, exp.key, exp.count, exp.input_shapes) == ("outer", "aten::exp", 2, [[2, 3]])
    assert outer.self_cpu_time_total == pytest.approx(outer.cpu_time_total - exp.cpu_time_total, abs=1e-3)
    assert "outer" not in profile.key_averages().table(sort_by="count", row_limit=1)
    profile.export_chrome_trace(tmp_path / "trace.json")
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) == 3
    with pytest.warns(UserWarning, match="profile_memory"):
        flow.profiler.profile(profile_memory=True)


@pytest.mark.parametrize("extra", [{}, {"repeat": 2, "skip_first": 3}, {"skip_first": 1, "skip_first_wait": 1}])
def test_profile_follows_its_schedule(extra):
    ours, theirs = (engine.profiler.schedule(wait=2, warmup=1, active=2, **extra) for engine in (flow, torch))
    assert [ours(step).name for step in range(20)] == [theirs(step).name for step in range(20)]
    recorded = []
    with flow.profiler.profile(schedule=ours, on_trace_ready=lambda done: recorded.extend(done.events())) as profile:
        for step in range(20):
            with flow.profiler.record_function(str(step)):
                pass
            profile.step()
    assert [int(event.name) for event in recorded] == [step for step in range(20) if "RECORD" in theirs(step).name]


def test_swap_tensors():
    first, second = flow.nn.Parameter(flow.ones(2)), flow.zeros(3, dtype=flow.int8)
    first.note = "travels"
    flow.utils.swap_tensors(first, second)
    assert (type(first), first.tolist(), first.requires_grad) == (flow.Tensor, [0, 0, 0], False)
    assert (type(second), second.note) == (flow.nn.Parameter, "travels")
    second.sum().backward()
    assert second.grad.tolist() == [1, 1] and first.grad is None


def test_flattening_tensors_round_trips():
    tensors = [flow.arange(6).view(2, 3).T, flow.tensor(7)]
    pieces = flow._utils._unflatten_dense_tensors(flow._utils._flatten_dense_tensors(tensors), tensors)
    assert all(map(flow.equal, pieces, tensors))


def test_summary_writer_takes_our_tensors(tmp_path):
    with flow.utils.tensorboard.SummaryWriter(log_dir=tmp_path) as writer:
        writer.add_scalar("loss", flow.tensor(1.5, requires_grad=True), 3)
        writer.add_histogram("weights", flow.ones(4, dtype=flow.bfloat16))
        writer.add_image("picture", flow.ones(3, 2, 2))
    (log,) = tmp_path.iterdir()
    assert all(part in log.read_bytes() for part in (b"loss", struct.pack("<f", 1.5), b"weights", b"PNG"))


def test_printoptions_last_for_the_block():
    with flow._tensor_str.printoptions(precision=1):
        assert str(flow.tensor([0.123])) == "tensor([0.1])"
    assert str(flow.tensor([0.123])) == "tensor([0.1230])"


def test_flop_counter_agrees_with_torch():
    def count(engine):
        nn = engine.nn
        model = nn.Sequential(nn.Conv2d(4, 6, 3, groups=2), nn.ConvTranspose2d(6, 2, 2, stride=2), nn.Linear(6, 5))
        with importlib.import_module(f"{engine.__name__}.utils.flop_counter").FlopCounterMode(display=False) as counter:
            model(engine.ones(3, 4, 5, 5)) @ engine.ones(5, 7)
        return {module: sum(counts.values()) for module, counts in counter.get_flop_counts().items()}

    assert count(flow) == count(torch)
