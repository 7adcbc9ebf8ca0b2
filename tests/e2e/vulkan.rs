//! A real back end with memory of its own: llama.cpp's Vulkan, on Mesa's driver for the CPU.

use kvkeep_tests::{Cache, Launch, dependency, model, words};

use crate::{assert_restores_like_a_warm_slot, fill};

pub fn on_vulkan(arguments: &str) -> Launch {
    model_on_vulkan("plain", arguments)
}

pub fn model_on_vulkan(model: &str, arguments: &str) -> Launch {
    let driver = dependency("lavapipe/share/vulkan/icd.d/lvp_icd.x86_64.json");
    let launch = Launch::new(model).args("-c 512 --no-warmup").args(arguments);
    launch.env("VK_DRIVER_FILES", driver).env("GGML_VK_VISIBLE_DEVICES", "0")
}

#[test]
fn ggml_moves_the_rows_of_another_back_end() {
    let server = assert_restores_like_a_warm_slot(&on_vulkan("-ngl 99 -fa off -np 2"), 80);
    assert_eq!((server.logged("moved by ggml"), server.logged("warning")), (1, 0));
}

#[test]
fn layers_may_be_split_between_a_device_and_the_cpu() {
    let server = assert_restores_like_a_warm_slot(&on_vulkan("-ngl 2 -fa on -np 1"), 80);
    assert_eq!((server.logged("+ggml") + server.logged("ggml+"), server.logged("warning")), (1, 0));
}

#[test]
fn rows_under_adapters_are_shared_with_the_cpu() {
    let adapted = |launch: Launch| {
        launch.path("--lora", &model("plain-lora")).path("--control-vector", &model("plain-cvec"))
    };
    let (cache, prompt) = (Cache::default(), words(1, 80));
    fill(&adapted(Launch::new("plain")), &cache, &[&prompt]);
    let launch = adapted(on_vulkan("-ngl 2 -fa off -np 1"));
    let reply = launch.cached(&cache).complete(&prompt);
    assert_eq!(reply.computed, 1);
    reply.assert_close_to(&launch.stock().complete(&prompt));
}
