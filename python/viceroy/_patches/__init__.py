"""Every function of Python, torch or another library that Viceroy replaces, by feature.

Nothing else assigns to another module's attributes. A feature's own code supplies the replacements,
once the program has imported the library: `_patches.EXIT.apply(exit=make)`. `Target` explains how a
row is written. Traces name inputs after their rows, so those must keep their spelling.
"""

from viceroy._features import (
    COLLECTIVES,
    COMPILED_BREAKPOINTS,
    DISTRIBUTED_TENSORS,
    PARALLELIZE,
    REPLAY,
    TIMEOUTS,
    Feature,
)
from viceroy._patches.replacing import ALL, Named, Patches, for_each_code
from viceroy._patches.targets import Target

__all__ = ["ALL", "Named", "Patches", "for_each_code"]

#: If one of these is off, a replay can differ from its rank through no fault of the program.
FOR_REPLAY: list[Feature] = []


def _replay_of(what: str) -> Feature:
    FOR_REPLAY.append(feature := Feature(f"replay of {what}"))
    return feature


def _each(prefix: str, names: str, also: str = "", optional: bool = False) -> list[Target]:
    return [Target(prefix + name, also, optional) for name in names.split()]


# Collectives and diagnosis

_C10D = "torch.distributed.distributed_c10d:"
GROUPS = Patches(
    COLLECTIVES,
    rendezvous=_C10D + "rendezvous(url, rank, world_size)",
    new_group=_C10D + "_new_process_group_helper(..., group_size, group_rank, "
    "global_ranks_in_group, backend, store, group_name, backend_options, timeout, device_id)",
)
GROUP_TIMEOUTS = Patches(
    TIMEOUTS,
    set_timeout=Target(_C10D + "set_timeout|_set_pg_timeout(timeout, group)", "torch.distributed"),
    split=Target(_C10D + "split_group(..., parent_pg, split_ranks, timeout)", "torch.*"),
    extend=Target(_C10D + "_add_ephemeral_timeout_for_all_pgs(timeout)", optional=True),
)
WORK = Patches(
    Feature("following asynchronous collectives on a GPU"),
    wait="torch.distributed:Work.wait",
    future="torch.distributed:Work.get_future",
)
BATCHES = Patches(
    Feature("following batches of sends and receives on a GPU"),
    start="torch.distributed:ProcessGroup._start_coalescing",
    end="torch.distributed:ProcessGroup._end_coalescing",
)
LOSS_SCALING = Patches(
    Feature("finding NaNs and infinities in gradients"),
    scale="torch.amp.grad_scaler:GradScaler.scale(self, outputs)",
)
EXIT = Patches(Feature("the stack of a rank that calls os._exit"), exit="os:_exit")

# Watching another launcher's ranks

TORCHRUN = Patches(
    Feature("keeping a dead rank's peers until its trace is saved"),
    close="torch.distributed.elastic.multiprocessing.api:PContext.close(self, ...)",
)
SPAWNED = Patches(
    Feature("replay of ranks that multiprocessing spawns"),
    prepare="multiprocessing.spawn:prepare(data)",
)
CHILDREN = Patches(
    Feature("replay of ranks that multiprocessing starts"),
    run="multiprocessing.process:BaseProcess.run(self)",
)
RAY_WORKER = Patches(
    Feature("replay of Ray's workers"),
    function="ray._private.function_manager:FunctionActorManager.get_execution_info(self, ...)",
)

# VERL's workers on a mesh

VERL = Patches(
    Feature("VERL's worker groups"),
    put="verl.utils.ray_utils:parallel_put(data_list, ...)",
    get="ray:get(object_refs, ..., timeout)",
    wait="ray:wait(ray_waitables, ..., num_returns, timeout)",
    place="verl.single_controller.ray.base:RayResourcePool.get_placement_groups(self, ...)",
    check="verl.single_controller.ray.base:ResourcePoolManager._check_resource_available(self)",
)

# The debugger

PDB = Patches(
    Feature("breakpoint() and pdb.set_trace() in the debugger"),
    set_trace="pdb:Pdb.set_trace(self, frame, ...)",
)
WORKERS = Patches(
    Feature("breakpoints in a rank's child processes"),
    start="multiprocessing.process:BaseProcess.start(self)",
)
DYNAMO = Patches(
    COMPILED_BREAKPOINTS,
    translator="torch._dynamo.symbolic_convert:InstructionTranslatorBase.__init__",
)
SLEEP = Patches(
    Feature("interrupting a sleep at the debugger's prompt"), beneath=True, sleep="time:sleep"
)

# Recording and replay

_CLOCKS = "time monotonic perf_counter process_time thread_time clock_gettime"
INPUTS = Patches(
    REPLAY,
    # Those on files come first, so that own code's calls, which are inputs, do not get to them.
    open=Target("io:open", "builtins"),
    open_descriptor="os:open",
    look=_each("os:", "stat lstat access listdir scandir"),
    change=_each("os:", "mkdir rmdir remove unlink rename replace"),
    resolve="os.path:realpath",
    load_extension="importlib.machinery:ExtensionFileLoader.create_module(self, spec)",
    read_variable="os:_Environ.__getitem__(self, key)",
    list_variables="os:_Environ.__iter__(self)",
    input=[
        *_each("time:", _CLOCKS),
        *_each("time:", _CLOCKS.replace(" ", "_ns ") + "_ns"),
        *_each("time:", "sleep localtime gmtime strftime ctime asctime"),
        *_each("os:", "urandom getpid getppid getcwd cpu_count uname listdir stat system"),
        *_each("os.path:", "exists isfile isdir getsize getmtime abspath expanduser"),
        *_each("pathlib:Path.", "exists is_file is_dir stat resolve"),
        *_each("socket:", "gethostname getfqdn gethostbyname socket.getsockname"),
        *_each("subprocess:", "run call check_call check_output"),
        *_each("tempfile:", "mkdtemp gettempdir"),
        *_each("", "builtins:input platform:node random:_urandom uuid:uuid1"),
    ],
    listing=[Target("os:walk"), *_each("pathlib:Path.", "glob rglob iterdir")],
    seed=Target("random:Random.seed(self, a, version)", "random"),
)
SOURCES = Patches(
    _replay_of("modules as they were imported"),
    get_code="importlib.machinery:SourceFileLoader.get_code(self, fullname)",
)
GLOB = Patches(_replay_of("glob"), input="glob:glob", listing="glob:iglob")
DATETIME = Patches(
    _replay_of("datetime.now"),
    input=[Target("datetime:datetime.now"), Target("datetime:datetime.utcnow", optional=True)],
)
MEMMAP = Patches(
    _replay_of("numpy.memmap"),
    load="numpy:load(file, mmap_mode, ...)",
    new="numpy:memmap.__new__(..., filename, dtype, mode)",
    get_item="numpy:memmap.__getitem__(self, index)",
)
CUDA = Patches(
    _replay_of("what torch.cuda reports"),
    input=_each(
        "torch.cuda:",
        "is_available device_count current_device get_device_name mem_get_info memory_allocated "
        "max_memory_allocated memory_reserved max_memory_reserved",
    ),
    fact=_each(
        "torch.cuda:",
        "is_bf16_supported get_device_capability get_device_properties memory_stats memory_summary",
    ),
)
ACCELERATOR = Patches(
    _replay_of("what torch.accelerator reports"),
    fact=[
        *_each("torch.accelerator:", "is_available device_count current_accelerator"),
        Target("torch.accelerator:current_device_index|current_device_idx"),
    ],
)
LOADERS = Patches(
    _replay_of("DataLoaders"),
    begin="torch.utils.data.dataloader:DataLoader.__iter__(self)",
    advance="torch.utils.data.dataloader:_BaseDataLoaderIter.__next__(self)",
)
TORCH_SEED = Patches(_replay_of("torch.seed"), seed=Target("torch.random:seed", "torch"))
TORCH_SAVE = Patches(
    _replay_of("a torch.save that failed"),
    save=Target("torch.serialization:save(obj, f, ...)", "torch"),
)
AUTOCAST = Patches(
    _replay_of("a layer under autocast"), leave="torch.amp.autocast_mode:autocast.__exit__"
)
DDP = Patches(
    _replay_of("DDP's first broadcast of a large model"),
    broadcast="torch.distributed:_broadcast_coalesced",
)
ASYNC_SAVE = Patches(
    _replay_of("async_save"),
    save=Target(
        "torch.distributed.checkpoint.state_dict_saver:async_save", "torch.distributed.checkpoint"
    ),
)
STATEFUL_LOADERS = Patches(
    _replay_of("StatefulDataLoaders"),
    method=_each("torchdata.stateful_dataloader:StatefulDataLoader.", "__iter__ state_dict"),
)
DATASETS = Patches(
    _replay_of("Hugging Face datasets"),
    function=[
        *_each("datasets.load:", "load_dataset load_from_disk", "datasets.*"),
        *_each("datasets.combine:", "concatenate_datasets interleave_datasets", "datasets.*"),
        Target("datasets.distributed:split_dataset_by_node", "datasets.*"),
    ],
    method=[
        *_each("datasets:", "Dataset.* IterableDataset.*"),
        *_each("datasets:", "Column.* IterableColumn.*", optional=True),
    ],
)
DEEPSPEED = Patches(
    _replay_of("DeepSpeed"),
    step="deepspeed.runtime.engine:DeepSpeedEngine.step",
    build_kernels=Target("deepspeed.comm.torch:build_shm_op", "deepspeed.*", optional=True),
)
_HUB = "huggingface_hub.*"
RAY = Patches(_replay_of("ray.get"), function=Target("ray._private.worker:get", "ray"))
HUB_FILES = Patches(
    _replay_of("files from the Hugging Face Hub"),
    function=_each(
        "huggingface_hub.file_download:", "hf_hub_download try_to_load_from_cache", _HUB
    ),
)
HUB_SNAPSHOTS = Patches(
    _replay_of("snapshots from the Hugging Face Hub"),
    function=Target("huggingface_hub._snapshot_download:snapshot_download", _HUB),
)
HUB_API = Patches(
    _replay_of("the Hugging Face Hub's answers"),
    method=_each(
        "huggingface_hub.hf_api:HfApi.",
        "model_info repo_info dataset_info list_repo_files whoami repo_exists file_exists "
        "revision_exists create_repo",
        "huggingface_hub.hf_api",
    ),
)
TRANSFORMERS = Patches(
    _replay_of("the downloads of Transformers"),
    function=[
        Target("transformers.utils.hub:has_file", "transformers.*"),
        *_each(
            "transformers.utils.hub:", "cached_files list_repo_templates", "transformers.*", True
        ),
    ],
)

# Only in the process of a replay

SANDBOX = Patches(
    Feature("the sandbox that a replay needs"),
    beneath=True,
    open=[Target("io:open", "builtins"), Target("tokenize:_builtin_open")],
    open_descriptor="os:open",
    look=_each("os:", "stat lstat listdir scandir access readlink"),
    change=_each("os:", "mkdir remove unlink rmdir truncate chmod chown utime"),
    move=_each("os:", "rename replace link symlink"),
    remove_tree="shutil:rmtree",
    enter="os:chdir",
    report_folder="os:getcwd",
    signal="os:kill",
    signal_group="os:killpg",
)
SAFETENSORS = Patches(
    _replay_of("safetensors' writing"), write=Target("safetensors:serialize_file", "safetensors.*")
)
EDITS = Patches(
    Feature("replay with edited source"),
    function="cloudpickle.cloudpickle:_make_function(code, globals, ...)",
    skeleton="cloudpickle.cloudpickle:_make_skeleton_class",
)
SPIKES = Patches(Feature("replay of a spike"), backward="torch.autograd:backward(tensors, ...)")
NO_GPU = Patches(
    _replay_of("a GPU's trace on a CPU"),
    ignore=[
        *_each(
            "torch.cuda:",
            "set_device synchronize empty_cache reset_peak_memory_stats manual_seed "
            "manual_seed_all set_stream set_sync_debug_mode _sleep",
        ),
        *_each("torch.cuda.nvtx:", "range_push range_pop mark"),
        *_each("torch.accelerator:", "set_device_index|set_device_idx synchronize"),
    ],
    nccl_version="torch.cuda.nccl:version",  # torch logs it with a collective's error.
    stream=_each("torch.cuda:", "Stream Event current_stream default_stream"),
    device=_each("torch.cuda:", "device stream"),
    load_storage="torch.storage:_load_from_bytes",
    ddp="torch.nn.parallel.distributed:DistributedDataParallel.__init__",
    join="torch.distributed:init_process_group",
    barrier="torch.distributed:barrier",
    mesh="torch.distributed.device_mesh:DeviceMesh.__init__(self, device_type, ...)",
    scaler="torch.amp.grad_scaler:GradScaler.__init__(self, device, ...)",
    default_device="torch.utils._device:DeviceContext.__init__(self, device)",
    autocast="torch.amp.autocast_mode:autocast.__init__(self, device_type, dtype, ...)",
)

# Distributed tensors and `parallelize`

MESH_RANDOM = Patches(
    DISTRIBUTED_TENSORS,
    # Where there is a `_manual_seed_impl`, `manual_seed` looks it up, however that was imported.
    seed=Target("torch.random:_manual_seed_impl|manual_seed(seed)", "torch"),
    get_state=Target("torch.random:get_rng_state", "torch"),
    set_state=Target("torch.random:set_rng_state(new_state)", "torch"),
    truncate="torch.nn.init:_no_grad_trunc_normal_(tensor, mean, std, a, b, generator)",
)
CHECKPOINTS = Patches(PARALLELIZE, apply="torch.utils.checkpoint:CheckpointFunction.apply")

# The kernel

PROMPTS = Patches(
    Feature("input() and getpass() in a notebook"),
    ask="builtins:input",
    ask_password="getpass:getpass",
)
THREADS = Patches(
    Feature("showing a thread's output in the cell that started it"),
    start="threading:Thread.start(self)",
)
TASKS = Patches(
    Feature("asyncio.create_task in a cell that does not await"),
    create=Target("asyncio.tasks:create_task(coro, ...)", "asyncio"),
)
COMMS = Patches(Feature("widgets"), create="comm:create_comm")
