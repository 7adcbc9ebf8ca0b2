//! Predicts the token behind a prompt. A second run restores the prompt, and computes only its end.
//!
//! Its arguments are a model, a prompt, and a tenant's name if there is one.

use std::env;
use std::error::Error;
use std::num::NonZeroU32;

use kvkeep_api::{Cache, Options, Request};
use llama_cpp_2::context::params::LlamaContextParams;
use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_2::llama_batch::LlamaBatch;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::sampling::LlamaSampler;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(env::args().skip(1));
    let [model, prompt, tenant @ ..] = &arguments[..] else {
        return Err("usage: restore MODEL PROMPT [TENANT]".into());
    };
    let backend = LlamaBackend::init()?;
    let model = LlamaModel::load_from_file(&backend, model, &Default::default())?;
    let tokens = model.vocab().tokenize(prompt.as_bytes(), true, false);
    let cells = u32::try_from(tokens.len())? + 64;
    let params = LlamaContextParams::default().with_n_ctx(NonZeroU32::new(cells));
    let mut context = model.new_context(&backend, params.with_n_batch(cells))?;

    // The folder and the budgets come from the KVKEEP_* variables.
    let attachment = Cache::open(&Options::default())?.attach(&mut context)?;
    let request = tenant.first().map_or_else(Request::default, Request::salted);
    let restored = attachment.restore(&mut context, request, 0, &tokens)?;
    context.decode(&mut LlamaBatch::get_one(&tokens[restored..])?)?;
    attachment.store(&mut context, request, 0)?;

    let next = LlamaSampler::greedy().sample(&context, -1);
    println!("restored {restored} of {} tokens, and the next is {}", tokens.len(), next.0);
    Ok(())
}
