//! End-to-end tests, through the built binary.

mod agents;
mod allocations;
mod audit;
mod batches;
mod bench;
mod builtin_templates;
mod compressed;
mod convert;
#[cfg(target_os = "linux")]
mod cuda;
mod decoder;
mod defaults;
mod dialects;
mod embeddings;
mod engine;
mod experts;
mod families;
mod faulty_models;
mod figures;
mod guides;
mod harness;
mod hub;
mod hybrids;
mod in_process;
mod inspect;
mod llama_server;
mod load;
mod ollama;
mod ollama_store;
mod openai;
mod operating;
mod overflow;
mod perplexity;
mod plan;
mod reference;
mod rope_keys;
#[cfg(target_os = "linux")]
mod several;
mod speculation;
mod stages;
mod templates;
mod tokenize;
mod tolerance;
mod variants;
