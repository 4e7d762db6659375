"""The one table of names that we declare but do not support: by feature, then by module ("" is the root).

Libraries import, subclass and annotate with these; calling one raises NotImplementedError. A name with a capital is a
class. A name belongs here only if code that never uses the feature needs it to exist, or to say why it fails.
"""

DECLARED: dict[str, dict[str, str]] = {
    "fx tracing": {
        "fx": "Graph GraphModule Interpreter Node Proxy Tracer Transformer symbolic_trace",
        "fx._pytree": "register_pytree_flatten_spec",
        "fx._symbolic_trace": "",
        "fx.graph": "Graph",
        "fx.graph_module": "GraphModule _CodeOnlyModule _USER_PRESERVED_ATTRIBUTES_KEY _copy_attr",
        "fx.node": "Argument Node Target map_aggregate map_arg",
        "fx.passes.infra.pass_base": "PassResult",
        "fx.proxy": "Attribute ParameterProxy Proxy",
    },
    "TorchScript archives and graphs": {
        "jit": "RecursiveScriptModule ScriptFunction TracedModule load save",
        "jit._script": "RecursiveScriptModule",
        "": "PyTorchFileReader ScriptFunction ScriptModule",
        "_C": "Graph ScriptFunction ScriptModule Value",
    },
    "ONNX export": {
        "onnx": "ONNXProgram export",
        "onnx.operators": "",
        "onnx.symbolic_opset9": "",
        "onnx.symbolic_opset11": "",
    },
    "torch.export": {
        "export": "Dim ExportedProgram export load save",
    },
    "the internals of torch's compiler": {
        "_custom_ops": "get_ctx",
        "_dynamo": "explain export",
        "_dynamo.exc": "Unsupported",
        "_higher_order_ops.associative_scan": "associative_scan",
        "_subclasses": "FakeTensor FakeTensorMode",
        "_subclasses.fake_tensor": "FakeTensor FakeTensorMode",
        "_subclasses.functional_tensor": "FunctionalTensor",
        "library": "triton_op wrap_triton",
    },
    "__torch_dispatch__": {
        "utils._python_dispatch": "TorchDispatchMode",
    },
    "flex attention": {
        "nn.attention.flex_attention": (
            "AuxRequest BlockMask _DEFAULT_SPARSE_BLOCK_SIZE and_masks create_block_mask create_mask flex_attention "
            "or_masks"
        ),
    },
    "quantized tensors": {
        "ao.quantization": (
            "DeQuantStub QConfig QuantStub convert fuse_modules fuse_modules_qat get_default_qat_qconfig "
            "get_default_qconfig prepare prepare_qat quantize_dynamic"
        ),
        "quantization": (
            "DeQuantStub QConfig QuantStub convert fuse_modules get_default_qconfig prepare quantize_dynamic"
        ),
        "nn.intrinsic": "",
        "nn.quantized": "FloatFunctional",
        "": "quantize_per_channel quantize_per_tensor",
    },
    "sparse tensors": {
        "sparse": "FloatTensor addmm mm softmax sum",
        "": "sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor",
    },
    "NVIDIA's and Intel's profilers": {
        "autograd.profiler": "emit_itt emit_nvtx",
    },
    "dual tensors": {
        "autograd.forward_ad": "dual_level make_dual unpack_dual",
    },
    "selective checkpointing": {
        "utils.checkpoint": "CheckpointPolicy SelectiveCheckpointContext create_selective_checkpoint_contexts",
    },
    "functionalization": {
        "func": "functionalize",
    },
    "iterative eigensolvers": {
        "": "lobpcg",
    },
    "DataPipes": {
        "utils.data": "DFIterDataPipe DataChunk IterDataPipe MapDataPipe functional_datapipe",
        "utils.data.datapipes.iter.combinatorics": "ShufflerIterDataPipe",
        "utils.data.graph_settings": "apply_shuffle_settings",
    },
    "nested tensors": {
        "nested": "as_nested_tensor nested_tensor",
    },
    "C++ and CUDA extensions": {
        "utils.cpp_extension": "BuildExtension CUDAExtension CppExtension load load_inline",
    },
    "devices other than the CPU and CUDA": {
        "mps": "current_allocated_memory driver_allocated_memory get_rng_state set_rng_state synchronize",
        "xpu": (
            "Event Stream current_device get_device_name get_device_properties max_memory_allocated memory_allocated "
            "reset_peak_memory_stats set_device synchronize"
        ),
    },
    "symbolic sizes": {
        "": "SymBool SymFloat SymInt",
    },
    "capturing CUDA graphs by hand": {
        "cuda": "CUDAGraph graph graph_pool_handle make_graphed_callables",
    },
    "distributed training": {
        "distributed": (
            "DeviceMesh FileStore ProcessGroup Store TCPStore Work all_gather all_gather_into_tensor all_gather_object "
            "all_reduce all_to_all all_to_all_single barrier broadcast broadcast_object_list destroy_process_group "
            "gather get_backend get_process_group_ranks get_rank get_world_size init_device_mesh init_process_group "
            "new_group recv reduce reduce_scatter reduce_scatter_tensor scatter send"
        ),
        "distributed._functional_collectives": "",
        "distributed._tensor": "DTensor",
        "distributed.algorithms.join": "Join Joinable",
        "distributed.device_mesh": "DeviceMesh init_device_mesh",
        "distributed.fsdp": "FSDPModule FullyShardedDataParallel fully_shard",
        "distributed.nn": "all_gather",
        "distributed.tensor": "DTensor Partial Placement Replicate Shard distribute_tensor",
    },
}
