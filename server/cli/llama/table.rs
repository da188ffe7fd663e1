//! llama-server's flags, and what candor does with each.
//!
//! A row has a flag's names, then `VALUE` if it takes one or `[on]` if it may, then its variable without `LLAMA_ARG_`
//! after a `$`, and then each value that asks for nothing after an `=`. A flag with such a value is dropped.

use serde_json::json;

use self::Treatment::{Becomes, Converted, Gathered, NoEffect, Refused, Undoes};

#[derive(Clone, Copy)]
pub(super) enum Treatment {
    /// This flag of candor's, with the same value.
    Becomes(&'static str),
    /// This flag of candor's, with the value that the function gives. Without one, the flag is refused.
    Converted(&'static str, fn(&str) -> Option<String>),
    /// It takes back this flag of candor's, if that came earlier.
    Undoes(&'static str),
    /// It makes a flag of candor's together with another row.
    Gathered(Half),
    /// Why leaving it out changes no result.
    NoEffect(&'static str),
    /// What to do instead.
    Refused(&'static str),
}

#[derive(Clone, Copy)]
pub(super) enum Half {
    KeyType,
    ValueType,
    Repository,
    File,
}

const VARIABLES: &str = "--chat-template-kwargs";

pub(super) const TABLE: &[(Treatment, &[&str])] = &[
    (Becomes("--model"), &["-m --model VALUE $MODEL"]),
    (Gathered(Half::Repository), &["-hf -hfr --hf-repo VALUE $HF_REPO"]),
    (Gathered(Half::File), &["-hff --hf-file VALUE $HF_FILE"]),
    (Becomes("--offline"), &["--offline $OFFLINE"]),
    (Converted("--alias", first), &["-a --alias VALUE $ALIAS"]),
    // Its variable has a place of its own in the order of those that can ask for a window.
    (Becomes("--ctx-size"), &["-c --ctx-size VALUE"]),
    (Becomes("--min-ctx"), &["-fitc --fit-ctx VALUE $FIT_CTX"]),
    (Gathered(Half::KeyType), &["-ctk --cache-type-k VALUE $CACHE_TYPE_K"]),
    (Gathered(Half::ValueType), &["-ctv --cache-type-v VALUE $CACHE_TYPE_V"]),
    (Becomes("--parallel"), &["-np --parallel VALUE $N_PARALLEL =-1"]),
    (Becomes("--threads"), &["-t --threads VALUE $THREADS =-1 =0"]),
    (Becomes("--gpu-layers"), &["-ngl --gpu-layers --n-gpu-layers VALUE $N_GPU_LAYERS"]),
    (Becomes("--cpu-moe"), &["-cmoe --cpu-moe $CPU_MOE"]),
    (Becomes("--n-cpu-moe"), &["-ncmoe --n-cpu-moe VALUE $N_CPU_MOE"]),
    (Becomes("--override-tensor"), &["-ot --override-tensor VALUE $OVERRIDE_TENSOR"]),
    (Becomes("--device"), &["-dev --device VALUE $DEVICE"]),
    (Becomes("--rope-scaling"), &["--rope-scaling VALUE $ROPE_SCALING_TYPE"]),
    (Becomes("--rope-scale"), &["--rope-scale VALUE $ROPE_SCALE"]),
    (Converted("--rope-scale", reciprocal), &["--rope-freq-scale VALUE $ROPE_FREQ_SCALE =0"]),
    (Becomes("--rope-freq-base"), &["--rope-freq-base VALUE $ROPE_FREQ_BASE =0"]),
    (Becomes("--yarn-orig-ctx"), &["--yarn-orig-ctx VALUE $YARN_ORIG_CTX =0"]),
    (Becomes("--yarn-ext-factor"), &["--yarn-ext-factor VALUE $YARN_EXT_FACTOR =-1"]),
    (Becomes("--yarn-attn-factor"), &["--yarn-attn-factor VALUE $YARN_ATTN_FACTOR =-1"]),
    (Becomes("--yarn-beta-fast"), &["--yarn-beta-fast VALUE $YARN_BETA_FAST =-1"]),
    (Becomes("--yarn-beta-slow"), &["--yarn-beta-slow VALUE $YARN_BETA_SLOW =-1"]),
    (Becomes("--override-kv"), &["--override-kv VALUE"]),
    (Becomes("--embeddings"), &["--embedding --embeddings $EMBEDDINGS"]),
    (Becomes("--rerank"), &["--rerank --reranking $RERANKING"]),
    (Becomes("--pooling"), &["--pooling VALUE $POOLING"]),
    (Becomes("--models-dir"), &["--models-dir VALUE $MODELS_DIR"]),
    (Becomes("--models-preset"), &["--models-preset VALUE $MODELS_PRESET"]),
    (Becomes("--models-max"), &["--models-max VALUE $MODELS_MAX =0"]),
    (Becomes("--host"), &["--host VALUE $HOST"]),
    (Becomes("--port"), &["--port VALUE $PORT"]),
    (Becomes("--api-key"), &["--api-key VALUE $LLAMA_API_KEY"]),
    (Becomes("--api-key-file"), &["--api-key-file VALUE $API_KEY_FILE"]),
    (Becomes("--cors-origin"), &["--cors-origins VALUE $CORS_ORIGINS"]),
    (Becomes("--log-file"), &["--log-file VALUE $LOG_FILE"]),
    (Becomes("--log-format=json"), &["--log-jsonl $LOG_JSONL"]),
    (Becomes("--max-tokens"), &["-n --predict --n-predict VALUE $N_PREDICT"]),
    (Converted("--stop", unescape), &["-r --reverse-prompt VALUE"]),
    (Becomes("--no-cache-prompt"), &["--no-cache-prompt $NO_CACHE_PROMPT"]),
    (Undoes("--no-cache-prompt"), &["--cache-prompt $CACHE_PROMPT"]),
    (Becomes("--no-slots"), &["--no-slots $NO_ENDPOINT_SLOTS"]),
    (Undoes("--no-slots"), &["--slots $ENDPOINT_SLOTS"]),
    (Becomes("--no-webui"), &["--no-ui $NO_UI", "--no-webui $NO_WEBUI"]),
    (Undoes("--no-webui"), &["--ui --webui"]),
    (Becomes("--seed"), &["-s --seed VALUE"]),
    (Becomes("--temperature"), &["--temp --temperature VALUE $TEMPERATURE"]),
    (Becomes("--top-k"), &["--top-k VALUE $TOP_K"]),
    (Becomes("--top-p"), &["--top-p VALUE $TOP_P"]),
    (Becomes("--min-p"), &["--min-p VALUE $MIN_P"]),
    (Becomes("--repeat-penalty"), &["--repeat-penalty VALUE $REPEAT_PENALTY"]),
    (Becomes("--presence-penalty"), &["--presence-penalty VALUE $PRESENCE_PENALTY"]),
    (Becomes("--frequency-penalty"), &["--frequency-penalty VALUE $FREQUENCY_PENALTY"]),
    (Becomes("--typical-p"), &["--typical --typical-p VALUE"]),
    (Becomes("--top-n-sigma"), &["--top-nsigma --top-n-sigma VALUE"]),
    (Becomes("--sampler-seq"), &["--sampler-seq --sampling-seq VALUE"]),
    (Converted("--dry-sequence-breaker", unescape), &["--dry-sequence-breaker VALUE"]),
    (Becomes("--chat-template"), &["--chat-template VALUE $CHAT_TEMPLATE"]),
    (Becomes("--chat-template-file"), &["--chat-template-file VALUE $CHAT_TEMPLATE_FILE"]),
    (Becomes(VARIABLES), &["--chat-template-kwargs VALUE $CHAT_TEMPLATE_KWARGS"]),
    (Becomes("--reasoning-format"), &["--reasoning-format VALUE $THINK"]),
    (Converted(VARIABLES, thinking), &["-rea --reasoning VALUE $REASONING =auto"]),
    (Becomes("--reasoning-budget"), &["--reasoning-budget VALUE $THINK_BUDGET"]),
    (Converted(VARIABLES, effort), &["--reasoning-effort VALUE $REASONING_EFFORT =default"]),
    (
        NoEffect("candor always does this"),
        &[
            "--jinja $JINJA",
            "-cb --cont-batching $CONT_BATCHING",
            "-kvu --kv-unified $KV_UNIFIED",
            "--no-context-shift $NO_CONTEXT_SHIFT",
            "--metrics $ENDPOINT_METRICS",
            "--mmap $MMAP",
            "--no-warmup",
            "--no-mmproj --no-mmproj-auto $NO_MMPROJ",
            "--no-prefill-assistant $NO_PREFILL_ASSISTANT",
            "-e --escape",
        ],
    ),
    (NoEffect("attention is always fused"), &["-fa --flash-attn [on] $FLASH_ATTN"]),
    (
        NoEffect("candor chooses its own batches and threads for them"),
        &[
            "-b --batch-size VALUE $BATCH",
            "-ub --ubatch-size VALUE $UBATCH",
            "-nocb --no-cont-batching $NO_CONT_BATCHING",
            "-tb --threads-batch VALUE",
            "--threads-http VALUE $THREADS_HTTP",
            "--poll --poll-batch VALUE",
            "--prio --prio-batch VALUE",
            "--warmup",
            "-bs --backend-sampling $BACKEND_SAMPLING",
        ],
    ),
    (
        NoEffect("use taskset or numactl to place the process"),
        &[
            "-C --cpu-mask -Cb --cpu-mask-batch VALUE",
            "-Cr --cpu-range -Crb --cpu-range-batch VALUE",
            "--cpu-strict --cpu-strict-batch VALUE",
            "--numa VALUE $NUMA",
        ],
    ),
    (
        NoEffect("the plan decides what memory holds, and where"),
        &[
            "--no-mmap $NO_MMAP",
            "--mlock $MLOCK",
            "-lm --load-mode VALUE $LOAD_MODE",
            "-dio --direct-io $DIO",
            "-nr --no-repack --repack $NO_REPACK",
            "--no-host $NO_HOST",
            "-fit --fit [on] $FIT",
            "-fitt --fit-target VALUE $FIT_TARGET",
            "-ts --tensor-split VALUE $TENSOR_SPLIT",
            "-sm --split-mode VALUE $SPLIT_MODE",
            "-mg --main-gpu VALUE $MAIN_GPU",
            "-nkvo --no-kv-offload -kvo --kv-offload $NO_KV_OFFLOAD",
            "--no-op-offload --op-offload",
            "--no-mmproj-offload --mmproj-offload",
            "--sleep-idle-seconds VALUE",
        ],
    ),
    (
        NoEffect("all requests share one pool of pages, which is also the prefix cache"),
        &[
            "-no-kvu --no-kv-unified $NO_KV_UNIFIED",
            "-cram --cache-ram VALUE $CACHE_RAM",
            "--cache-reuse VALUE $CACHE_REUSE",
            "--swa-full $SWA_FULL",
            "-ctxcp --ctx-checkpoints --swa-checkpoints VALUE $CTX_CHECKPOINTS",
            "-cms --checkpoint-min-step VALUE",
            "--cache-idle-slots --no-cache-idle-slots",
            "-sps --slot-prompt-similarity VALUE",
            "-dt --defrag-thold VALUE $DEFRAG_THOLD",
            "--slot-save-path VALUE $SLOT_SAVE_PATH",
            "--keep VALUE",
        ],
    ),
    (Becomes("--spec-type"), &["--spec-type VALUE $SPEC_TYPE"]),
    (Becomes("--model-draft"), &["-md --model-draft --spec-draft-model VALUE $SPEC_DRAFT_MODEL"]),
    (Converted("--model-draft", on_hub), &["-hfd -hfrd --hf-repo-draft --spec-draft-hf VALUE $SPEC_DRAFT_HF_REPO"]),
    (Becomes("--spec-draft-n-max"), &["--spec-draft-n-max --draft --draft-max --draft-n VALUE $SPEC_DRAFT_N_MAX"]),
    (Becomes("--spec-draft-n-min"), &["--spec-draft-n-min --draft-min VALUE $SPEC_DRAFT_N_MIN"]),
    (Becomes("--spec-draft-p-min"), &["--spec-draft-p-min --draft-p-min VALUE $SPEC_DRAFT_P_MIN"]),
    (
        NoEffect("a draft model runs where the model's last layer does, with the same window, cache type and threads"),
        &[
            "-cd --ctx-size-draft VALUE",
            "-devd --device-draft --spec-draft-device VALUE",
            "-ctkd --cache-type-k-draft --spec-draft-type-k VALUE",
            "-ctvd --cache-type-v-draft --spec-draft-type-v VALUE",
            "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl VALUE $N_GPU_LAYERS_DRAFT",
            "-td --threads-draft --spec-draft-threads VALUE",
            "-tbd --threads-batch-draft --spec-draft-threads-batch VALUE",
        ],
    ),
    (
        NoEffect("lookup is on by default, and tunes itself"),
        &[
            "--spec-default",
            "--spec-ngram-simple-size-n --spec-ngram-map-k-size-n --spec-ngram-map-k4v-size-n --spec-ngram-size-n VALUE",
            "--spec-ngram-simple-size-m --spec-ngram-map-k-size-m --spec-ngram-map-k4v-size-m --spec-ngram-size-m VALUE",
            "--spec-ngram-simple-min-hits --spec-ngram-map-k-min-hits --spec-ngram-map-k4v-min-hits VALUE",
            "--spec-ngram-min-hits --spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match VALUE",
        ],
    ),
    (
        NoEffect("the routes and their time limits are always the same"),
        &["--props $ENDPOINT_PROPS", "-to --timeout VALUE $TIMEOUT", "--sse-ping-interval VALUE"],
    ),
    (
        NoEffect("the log has one level of detail"),
        &[
            "-v --verbose --log-verbose",
            "-lv --verbosity --log-verbosity VALUE $LOG_VERBOSITY",
            "--log-disable",
            "--log-colors [on] $LOG_COLORS",
            "--log-prefix --no-log-prefix $LOG_PREFIX",
            "--log-timestamps --no-log-timestamps $LOG_TIMESTAMPS",
            "--perf --no-perf $PERF",
        ],
    ),
    (
        NoEffect("it tunes a sampler that is off"),
        &["--mirostat-lr VALUE", "--mirostat-ent VALUE", "--dynatemp-exp VALUE", "--adaptive-decay VALUE"],
    ),
    (
        Refused("`candor serve --help` lists the samplers that there are"),
        &["--mirostat VALUE =0", "--dynatemp-range VALUE =0", "--adaptive-target VALUE =-1"],
    ),
    (
        Refused("Only a request can ask for this"),
        &[
            "-l --logit-bias VALUE",
            "-j --json-schema VALUE",
            "-jf --json-schema-file VALUE",
            "--embd-normalize VALUE =2",
        ],
    ),
    (
        Refused("Set the template's own variable for this with --chat-template-kwargs"),
        &["--reasoning-preserve $REASONING_PRESERVE", "--no-reasoning-preserve $NO_REASONING_PRESERVE"],
    ),
    (
        Refused("candor calls no tools itself: a client does"),
        &[
            "--tools VALUE $TOOLS",
            "-ag --agent $AGENT",
            "--mcp-servers-config VALUE $MCP_SERVERS_CONFIG",
            "--mcp-servers-json VALUE $MCP_SERVERS_JSON",
        ],
    ),
    (
        Refused("Merge it into the weights"),
        &["--lora VALUE", "--lora-scaled VALUE", "--control-vector VALUE", "--control-vector-scaled VALUE"],
    ),
    (
        Refused("--on-overflow truncate drops whole messages instead, and says so in the reply"),
        &["--context-shift $CONTEXT_SHIFT"],
    ),
    (Refused("--ctx is the window of every request"), &["--kv-unified-per-slot VALUE $KV_UNIFIED_PER_SLOT =0"]),
    (
        Refused(
            "Chats go through the file's Jinja template, or the one that --chat-template or --chat-template-file gives",
        ),
        &["--no-jinja $NO_JINJA", "--prefill-assistant $PREFILL_ASSISTANT"],
    ),
    (
        Refused("candor only reads and generates text, without control tokens"),
        &["-mm --mmproj VALUE $MMPROJ", "-mmu --mmproj-url VALUE $MMPROJ_URL", "-sp --special"],
    ),
    (
        Refused("Give one model, as a path or as hf:ORG/REPO[:QUANT], with any token in HF_TOKEN"),
        &[
            "-mu --model-url VALUE $MODEL_URL",
            "-dr --docker-repo VALUE $DOCKER_REPO",
            "--shard --ple VALUE $SHARD",
            "-hft --hf-token VALUE",
        ],
    ),
    (
        Refused("Put a reverse proxy in front of the server"),
        &[
            "--ssl-key-file VALUE $SSL_KEY_FILE",
            "--ssl-cert-file VALUE $SSL_CERT_FILE",
            "--api-prefix VALUE $API_PREFIX",
            "--path VALUE $STATIC_PATH",
            "--rpc VALUE $RPC",
        ],
    ),
];

pub(super) fn switch(value: &str) -> Option<bool> {
    match value {
        "on" | "enabled" | "true" | "1" => Some(true),
        "off" | "disabled" | "false" | "0" => Some(false),
        _ => None,
    }
}

fn on_hub(repository: &str) -> Option<String> {
    Some(format!("hf:{repository}"))
}

/// Every name is accepted in a request, so only the first alias matters.
fn first(names: &str) -> Option<String> {
    names.split(',').next().map(str::to_owned)
}

/// llama-server reads a backslash in a stop string as C does, and leaves one that begins no escape.
fn unescape(text: &str) -> Option<String> {
    let (mut bytes, mut rest) = (Vec::new(), text.as_bytes());
    let digit = |byte: &u8| char::from(*byte).to_digit(16).unwrap_or_default() as u8;
    loop {
        let (byte, after) = match rest {
            [] => return String::from_utf8(bytes).ok(),
            [b'\\', b'n', after @ ..] => (b'\n', after),
            [b'\\', b'r', after @ ..] => (b'\r', after),
            [b'\\', b't', after @ ..] => (b'\t', after),
            [b'\\', same @ (b'\'' | b'"' | b'\\'), after @ ..] => (*same, after),
            [b'\\', b'x', high, low, after @ ..] if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() => {
                (16 * digit(high) + digit(low), after)
            }
            [byte, after @ ..] => (*byte, after),
        };
        bytes.push(byte);
        rest = after;
    }
}

fn reciprocal(scale: &str) -> Option<String> {
    scale.parse::<f64>().ok().map(|scale| scale.recip().to_string())
}

fn thinking(value: &str) -> Option<String> {
    switch(value).map(|on| json!({"enable_thinking": on}).to_string())
}

fn effort(level: &str) -> Option<String> {
    Some(json!({"reasoning_effort": level}).to_string())
}
