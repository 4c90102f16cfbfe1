"""Says of each field of each record how it may leave the machine. A field that is not listed never does.

Each rule is a method of `Redactor` (redact.py), whose docstring says what it lets out. A field that holds
other records is `kept`, and these then have rows of their own.
"""

from msgspec import Struct

from ttchop.records import export, manifest, memory, options, run, sharding, verdict, workaround

_ROWS: dict[type[Struct], dict[str, str]] = {
    run.Run: {"kept": "format id created version suite git models redacted", "path": "subject project"},
    run.Git: {"kept": "commit dirty"},
    run.ModelRun: {
        "kept": "name analysis work seconds known exit_code load_timed_out required spent_budget",
        "error": "error",
    },
    run.Work: {
        "kept": "captured modules_exported modules_reused ops_tested ops_reused calls_traced calls_linked"
    },
    run.KnownOutcome: {"kept": "entry state findings", "words": "note"},
    options.KnownFailure: {"kept": "ticket kind op module", "words": "message"},
    run.Analysis: {
        "kept": "model_class analysed_at system options toolchain provenance modules units tests findings"
        " untested graph_breaks seconds weightless complete unfinished workarounds vetted memory_use"
        " sharding collectives",
        "path": "model snippets",
        "command": "command",
        "marked": "hostname",
        "words": "notes",
    },
    options.Options: {
        "kept": "variant phase no_weights trust_remote_code root_only all_modules module dtype backward"
        " no_link allow_fallback front_end target depth arch pcc max_error host_budget timeout load_timeout"
        " export_timeout shrink_budget sim_budget try_workarounds workaround_budget require model_budget"
        " machine mesh parallel",
        "path": "plugin simulator system_desc harness compile_options depends",
        "arguments": "args",
        "dropped": "share_values",
    },
    run.Toolchain: {"kept": "front_end target arch stands_for", "words": "plugin", "path": "parts"},
    sharding.Sharding: {"kept": "mesh axes source replicated"},
    sharding.OpSharding: {"kept": "text shape spec"},
    sharding.Replicated: {"kept": "name bytes"},
    sharding.Collective: {"kept": "op module count bytes", "path": "source"},
    run.Provenance: {"kept": "variables", "path": "files functions packages"},
    run.Unfinished: {"kept": "interrupted tested left machine_failed sim_seconds longest_sim_seconds"},
    run.Module: {"kept": "path parent class_name container status evidence units", "words": "note"},
    run.UniqueModule: {
        "kept": "id key class_name occurrences signature status evidence graphs fallbacks",
        "listing": "aten",
        "private": "log",
        "error": "error",
    },
    run.Signature: {
        "kept": "input_shapes input_dtypes output_shapes output_dtypes",
        "attributes": "parameters",
    },
    run.ModuleGraph: {"kept": "test ops backward numbers together", "program": "text"},
    run.OpUse: {"kept": "test op origins lines"},
    run.Origin: {"kept": "module torch_op", "path": "source"},
    run.Untested: {"kept": "module torch_op", "path": "source", "words": "reason"},
    run.GraphBreak: {"kept": "module", "path": "source", "code": "reason"},
    run.Snippet: {"kept": "first_line", "code": "lines"},
    run.Finding: {
        "kept": "id kind fails op torch_op modules origins stage backward tests shrunk numbers behind"
        " lowered_away shardings stand_ins",
        "path": "source",
        "message": "message",
        "trace": "trace",
        "call": "aten",
        "lowered": "ttnn_script",
    },
    run.WorkaroundSearch: {
        "kept": "found rejected hidden tests failures_left evidence",
        "path": "snippets",
        "remark": "stopped",
    },
    workaround.Workaround: {
        "kept": "candidate code comparison evidence ops_alone others before after",
        "remark": "doubt",
    },
    workaround.Rejection: {"kept": "candidate", "remark": "reason"},
    workaround.Candidate: {"kept": "method op", "path": "settings"},
    workaround.Cost: {"kept": "ops op_bytes peak_bytes"},
    verdict.Test: {"kept": "program verdict"},
    verdict.Program: {
        "kept": "op inputs outputs random conv_weight_bytes mesh",
        "program": "text",
        "op_attributes": "attributes",
    },
    verdict.Tensor: {"kept": "shape dtype role low high spec"},
    verdict.Verdict: {
        "kept": "stage kind evidence bytes_wanted bytes_available numbers levels first_bad_line divergence"
        " errors seconds depth memory own_ops wheel result_specs unbridged vetted",
        "message": "message",
        "trace": "trace",
        "lowered": "ttir ttnn script",
        "log": "log",
        "values": "values",
    },
    verdict.Comparison: {"kept": "level passed pcc max_error weak", "message": "detail"},
    verdict.Divergence: {"kept": "cause call line source_line"},
    memory.Memory: {
        "kept": "dram_bytes usable_bytes weights_bytes host_weights_bytes peak_bytes bfloat16_bytes op_bytes"
        " constants_bytes arguments results graphs earlier_bytes"
    },
    memory.MemoryUse: {"kept": "weights_bytes cache_bytes activations_bytes constants_bytes"},
    memory.Held: {"kept": "dram_bytes bfloat16_bytes weights_bytes host_weights_bytes"},
    export.Export: {
        "kept": "graphs steps fallbacks untested breaks error reads vetted model_vetted",
        "private": "log",
        "words": "notes",
    },
    export.SplitGraph: {"kept": "program ops backward tensors holders places handed_on cache cache_results"},
    export.SplitOp: {"kept": "program steps lines"},
    export.ExportOrigin: {"kept": "module site original", "call": "aten"},
    export.Site: {"kept": "line function name node", "path": "file"},
    export.Fallback: {"kept": "torch_op step backward"},
    export.UntestedCall: {"kept": "torch_op step", "words": "reason"},
    export.ExportBreak: {"kept": "step", "code": "reason"},
    export.ExportError: {"kept": "step kind backward", "message": "message", "trace": "trace"},
    export.Reads: {
        "kept": "names functions imports tensors generators state manifest",
        "anchored": "folder",
    },
    manifest.Manifest: {
        "kept": "variables blind",
        "anchored": "files installed listings links times searches cwd stamps written rewritten",
    },
    manifest.Search: {"kept": "names found"},
    # `call` takes these two apart itself.
    verdict.AtenCall: {"kept": "name overload args kwargs"},
    verdict.Argument: {"kept": "kind value shape dtype items"},
}

# By record and field.
RULES = {
    record: {field: rule for rule, fields in row.items() for field in fields.split()}
    for record, row in _ROWS.items()
}
