//! Programs that use the dynamic loader behave under `kvkeep run` as they do without it.

use crate::sandbox::Sandbox;

const SHARED: &str = "-shared -fPIC";
const PRELUDE: &str = "#define _GNU_SOURCE
    #include <dlfcn.h>
    #include <stdio.h>
    #define CALL(handle, name) ((long (*)(void))dlsym(handle, name))()\n";

fn compile(sandbox: &Sandbox, name: &str, source: &str, flags: &str) {
    sandbox.compile(name, &[PRELUDE, source].concat(), &format!("{flags} -ldl"));
}

#[track_caller]
fn assert_prints(sandbox: &Sandbox, variables: &str, expected: &str) {
    assert_eq!(sandbox.shell(&format!("{variables} ./program 2>&1")), expected, "the control");
    assert_eq!(sandbox.shell(&format!("{variables} $KVKEEP run -- ./program 2>&1")), expected);
}

#[test]
fn dlopen_searches_the_runpath_of_its_caller() {
    let sandbox = Sandbox::new();
    sandbox.shell("mkdir -p a/b");
    compile(&sandbox, "a/b/libinner.so", "long inner(void) { return 7; }", SHARED);
    let outer = r#"long outer(void) {
        return CALL(dlopen("libinner.so", RTLD_NOW), "inner")
            + CALL(dlopen("$ORIGIN/b/libinner.so", RTLD_NOW), "inner");
    }"#;
    compile(&sandbox, "a/libouter.so", outer, &format!("{SHARED} -Wl,-rpath,'$ORIGIN/b'"));
    let main =
        r#"int main(void) { printf("%ld", CALL(dlopen("a/libouter.so", RTLD_NOW), "outer")); }"#;
    compile(&sandbox, "program", main, "");
    assert_prints(&sandbox, "", "14");
}

#[test]
fn rtld_next_and_rtld_default_start_from_their_caller() {
    let sandbox = Sandbox::new();
    compile(&sandbox, "libthird.so", "long digits(void) { return 3; }", SHARED);
    for (name, digit) in [("libfirst.so", 1), ("libsecond.so", 2)] {
        let source =
            format!(r#"long digits(void) {{ return 10 * CALL(RTLD_NEXT, "digits") + {digit}; }}"#);
        compile(&sandbox, name, &source, SHARED);
    }
    let local = r#"long llocal(void) { return 4; }
        long find(void) { return CALL(RTLD_DEFAULT, "llocal") + 1; }"#;
    compile(&sandbox, "liblocal.so", local, SHARED);
    let main = r#"long digits(void);
        int main(void) { printf("%ld %ld", digits(), CALL(dlopen("liblocal.so", RTLD_NOW), "find")); }"#;
    compile(&sandbox, "program", main, "-Wl,--no-as-needed -lfirst -lsecond -lthird");
    assert_prints(&sandbox, "", "321 5");
}

#[test]
fn what_is_missing_is_not_found_and_dlerror_names_it() {
    let sandbox = Sandbox::new();
    let main = r#"#include <string.h>
        void look(void *handle, const char *name) {
            void *found = dlsym(handle, name);
            const char *error = dlerror();
            printf("%d%d ", found != NULL, error && strstr(error, name));
        }
        int main(void) {
            printf("%d ", dlerror() != NULL);
            void *handles[] = {RTLD_DEFAULT, dlopen(NULL, RTLD_NOW), dlopen("libc.so.6", RTLD_NOW)};
            for (int i = 0; i < 3; i++) look(handles[i], "llama_decode"), look(handles[i], "puts");
        }"#;
    compile(&sandbox, "program", main, "");
    assert_prints(&sandbox, "", "0 01 10 01 10 01 10 ");
}

#[test]
fn another_preload_on_dlsym_is_still_called() {
    let sandbox = Sandbox::new();
    let other = r#"#include <string.h>
        static long made_up(void) { return 9; }
        void *dlsym(void *handle, const char *name) {
            if (!strcmp(name, "made_up")) return made_up;
            __typeof__(&dlsym) real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
            if (!real) real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
            return real(handle, name);
        }"#;
    compile(&sandbox, "libother.so", other, SHARED);
    let main = r#"int main(void) { printf("%ld", CALL(dlopen(NULL, RTLD_NOW), "made_up")); }"#;
    compile(&sandbox, "program", main, "");
    assert_prints(&sandbox, "LD_PRELOAD=./libother.so", "9");
}

/// gVisor's vDSO is such a file.
#[test]
fn a_library_may_lie_below_the_address_that_it_was_linked_for() {
    let sandbox = Sandbox::new();
    let flags = format!("{SHARED} -Wl,-Ttext-segment=0xffffffffff700000");
    compile(&sandbox, "libhigh.so", "long ggml_init(void) { return 7; }", &flags);
    let main = r#"long ggml_init(void); int main(void) { printf("%ld", ggml_init()); }"#;
    compile(&sandbox, "program", main, "-lhigh");
    assert_prints(&sandbox, "", "7");
}

/// The same lock would stay held in a fork.
#[test]
fn dlsym_does_not_wait_for_a_thread_that_lists_the_libraries() {
    let sandbox = Sandbox::new();
    let main = r#"#include <link.h>
        #include <pthread.h>
        #include <unistd.h>
        void *look(void *libc) {
            printf("%d%d", !dlsym(libc, "puts"), !dlsym(RTLD_DEFAULT, "llabs"));
            return NULL;
        }
        int wait_for_it(struct dl_phdr_info *info, size_t size, void *libc) {
            pthread_t thread;
            pthread_create(&thread, NULL, look, libc);
            return !pthread_join(thread, NULL);
        }
        int main(void) { alarm(60), dl_iterate_phdr(wait_for_it, dlopen("libc.so.6", RTLD_NOW)); }"#;
    compile(&sandbox, "program", main, "-pthread");
    assert_prints(&sandbox, "", "00");
}

#[test]
fn an_allocator_may_look_its_functions_up_when_they_are_first_called() {
    let sandbox = Sandbox::new();
    let main = r#"#include <stdlib.h>
        void *libc, *__libc_malloc(size_t), __libc_free(void *);
        #define REAL(name) static __typeof__(&name) real; \
            if (libc && !real) real = dlsym(libc, #name);
        void *malloc(size_t size) { REAL(malloc) return (real ?: __libc_malloc)(size); }
        void free(void *block) { REAL(free) (real ?: __libc_free)(block); }
        int main(void) {
            libc = dlopen("libc.so.6", RTLD_NOW);
            free(malloc(1));
            printf("%d", !dlsym(libc, "puts"));
        }"#;
    compile(&sandbox, "program", main, "");
    assert_prints(&sandbox, "", "0");
}

#[test]
fn a_program_runs_with_address_sanitizer_and_its_own_options() {
    let sandbox = Sandbox::new();
    let main = r#"#include <stdlib.h>
        int main(void) { printf("%d", !malloc(-1ul / 2) + !dlsym(dlopen(NULL, RTLD_NOW), "puts")); }"#;
    let options = "ASAN_OPTIONS=allocator_may_return_null=1:log_path=log";
    let preload = "LD_PRELOAD=$(cc -print-file-name=libasan.so)";
    for (flags, variables) in [("-fsanitize=address", ""), ("", preload)] {
        compile(&sandbox, "program", main, flags);
        assert_prints(&sandbox, &format!("{options} {variables}"), "1");
    }
}

#[test]
fn each_of_two_copies_of_ggml_gets_its_own_calls() {
    let sandbox = Sandbox::new();
    for (copy, binding) in [(1, "lazy"), (2, "now"), (3, "lazy")] {
        let ggml = format!(
            "void ggml_init(void) {{}} long ggml_backend_sched_graph_compute_async(void) {{ return {copy}; }}"
        );
        compile(&sandbox, &format!("libggml{copy}.so"), &ggml, SHARED);
        let user = "long ggml_backend_sched_graph_compute_async(void);
            long run(void) { return (int)ggml_backend_sched_graph_compute_async(); }";
        let flags = format!("{SHARED} -lggml{copy} -Wl,-z,{binding},-z,relro");
        compile(&sandbox, &format!("libuser{copy}.so"), user, &flags);
    }
    let main = r#"int main(void) {
        const char *names[] = {"libuser1.so", "libuser2.so", "libuser3.so", "libuser1.so"};
        for (int i = 0; i < 4; i++) printf("%ld", CALL(dlopen(names[i], RTLD_LAZY), "run"));
    }"#;
    compile(&sandbox, "program", main, "");
    assert_prints(&sandbox, "", "1231");
}
