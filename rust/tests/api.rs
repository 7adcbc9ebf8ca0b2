//! Each call of the crate, against the real library. `make test-rust-api` runs this.

use std::num::NonZeroU32;
use std::process::Command;
use std::{env, panic};

use kvkeep_api::{Cache, Element, ErrorKind, Options, Plane, Planes, Request, Rope};
use llama_cpp_2::context::LlamaContext;
use llama_cpp_2::context::params::LlamaContextParams;
use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_2::llama_batch::LlamaBatch;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::token::LlamaToken;

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../.deps/models/plain.gguf");

fn logits_behind(context: &mut LlamaContext<'_>, tokens: &[LlamaToken]) -> Vec<f32> {
    context.decode(&mut LlamaBatch::get_one(tokens).unwrap()).unwrap();
    context.get_logits().into()
}

fn kind<T>(result: kvkeep_api::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

#[test]
fn the_example_restores_its_prompt_for_the_same_tenant() {
    let (dir, text) = (tempfile::tempdir().unwrap(), "A long prompt. ".repeat(20));
    let example = env::current_exe().unwrap().with_file_name("../examples/restore");
    let [cold, warm, other] = ["a", "a", "b"].map(|tenant| {
        let mut command = Command::new(&example);
        let output = command.args([MODEL, &text, tenant]).env("KVKEEP_DIR", dir.path()).output();
        let line = String::from_utf8(output.unwrap().stdout).unwrap();
        Vec::from_iter(line.split_whitespace().filter_map(|word| word.parse::<usize>().ok()))
    });
    assert!(cold[0] == 0 && cold[1] > 100, "{cold:?}");
    assert_eq!((warm, &other), (vec![cold[1] - 1, cold[1], cold[2]], &cold));
}

#[test]
fn another_context_restores_what_one_has_stored_and_gives_the_same_logits() {
    let (dir, backend) = (tempfile::tempdir().unwrap(), LlamaBackend::init().unwrap());
    let model = LlamaModel::load_from_file(&backend, MODEL, &Default::default()).unwrap();
    let params = LlamaContextParams::default().with_n_ctx(NonZeroU32::new(512)).with_n_threads(1);
    let new_context =
        || model.new_context(&backend, params.clone().with_n_threads_batch(1)).unwrap();
    let (mut first, mut second) = (new_context(), new_context());
    let (prompt, tenant) = (Vec::from_iter((300..500).map(LlamaToken)), Request::salted("a"));

    let options = Options::default().dir(dir.path().join("cache"));
    assert_eq!(
        kind(Cache::open(&options.clone().set("disk", "lots"))),
        Some(ErrorKind::InvalidArgument)
    );
    let cache = Cache::open(&options.set("block-size", "50")).unwrap();
    let (writer, reader) = (cache.attach(&mut first).unwrap(), cache.attach(&mut second).unwrap());
    assert_eq!(kind(cache.attach(&mut first)), Some(ErrorKind::AlreadyAttached));
    logits_behind(&mut first, &prompt[..199]);
    let expected = logits_behind(&mut first, &prompt[199..]);
    assert_eq!(kind(writer.store(&mut second, tenant, 0)), Some(ErrorKind::InvalidArgument));
    assert_eq!(kind(writer.store(&mut first, tenant, 7)), Some(ErrorKind::UnknownSequence));
    assert_eq!(writer.store(&mut first, tenant, 0).unwrap(), 200);
    assert_eq!(kind(writer.store(&mut first, Request::default(), 0)), Some(ErrorKind::Mismatch));
    writer.pin(tenant, &prompt).and_then(|()| writer.unpin(tenant, &prompt)).unwrap();
    drop(first);
    assert_eq!(kind(writer.flush()), Some(ErrorKind::ContextFreed));

    reader.prefetch(tenant, &prompt).unwrap();
    assert_eq!([tenant, Request::default()].map(|r| reader.lookup(r, &prompt).unwrap()), [199, 0]);
    assert_eq!(kind(reader.lookup(tenant, &[-5])), Some(ErrorKind::UnknownToken));
    assert_eq!(reader.restore(&mut second, tenant, 0, &prompt).unwrap(), 199);
    assert_eq!(reader.defragment(&mut second).unwrap(), 0);
    assert_eq!(logits_behind(&mut second, &prompt[199..]), expected);
    reader.flush().unwrap();
    let stats = cache.stats().unwrap();
    assert_eq!((stats.hits, stats.tokens_restored, stats.blocks), (1, 199, 4));
    assert_eq!(kvkeep_api::version(), env!("CARGO_PKG_VERSION"));
}

#[test]
fn the_programs_panic_hook_stays_its_own() {
    static SEEN: std::sync::Once = std::sync::Once::new();
    let earlier = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        SEEN.call_once(|| ());
        earlier(info);
    }));
    assert!(Planes::on_host([]).is_err());
    assert!(panic::catch_unwind(|| panic!("on purpose")).is_err() && SEEN.is_completed());
}

#[test]
fn the_kernels_quantize_turn_and_move_a_borrowed_plane() {
    let row = |x: f32, y: f32| [x, y].repeat(16);
    let mut rows = [row(1.0, 0.0), row(0.0, 0.0), row(0.0, 0.0)].concat();
    let frequencies = [std::f64::consts::FRAC_PI_2; 16];
    let keys = Plane::new(bytemuck::cast_slice_mut(&mut rows), 128, Element::F32);
    let mut planes =
        Planes::on_host([keys.quantized().with_rope(Rope::new(32, &frequencies))]).unwrap();
    let mut payload = vec![0; planes.token_size()];
    assert_eq!(payload.len(), 34);
    planes.gather(&[0], &mut payload).unwrap();
    planes.scatter(&[1], &payload, 0, 1).unwrap();
    planes.rope(&[0], 2).unwrap();
    planes.move_cells(&[0, 1], &[2, 0]).unwrap();
    assert_eq!(kind(planes.rope(&[3], 1)), Some(ErrorKind::InvalidArgument));
    drop(planes);
    let expected = [row(0.0, 1.0), row(0.0, 1.0), row(-1.0, 0.0)].concat();
    assert!(rows.iter().zip(expected).all(|(got, want)| (got - want).abs() < 1e-3), "{rows:?}");
}
