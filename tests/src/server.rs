//! A real llama-server on loopback, with or without kvkeep.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    Cache, Reply, Token, dependency, model, our_lines, preload, tested_tokens, vulkan_variables,
};

/// Only a server that hangs takes this long.
const TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULTS: &str = "-c 4096 -t 1 --threads-http 16 --cache-ram 0 --fit off";

/// How to start a server.
#[derive(Clone)]
pub struct Launch {
    /// The folder in `.deps` that has the server.
    llama: &'static str,
    model: Option<PathBuf>,
    arguments: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    preloads: Vec<PathBuf>,
}

/// A running server. Dropping it kills it.
pub struct Server {
    child: Child,
    port: u16,
    files: TempDir,
    agent: ureq::Agent,
}

impl Launch {
    /// A server for a test model with one thread and no RAM cache, whose tokens are counted.
    pub fn new(name: &str) -> Self {
        Self::counted_by(name, "count")
    }

    /// The same with another of the preloads that count.
    pub fn counted_by(name: &str, counter: &str) -> Self {
        Self::bare(&model(name)).args(DEFAULTS).preload(&preload(counter))
    }

    /// The same with a projector. The rows of images and sounds are counted as tokens.
    pub fn with_projector(name: &str, projector: &str) -> Self {
        let launch = Self::counted_by(name, "count_rows");
        launch.path("--mmproj", &model(&format!("projector-{projector}"))).args("--no-warmup")
    }

    /// A server with its own defaults, whose tokens are not counted.
    pub fn bare(model: &Path) -> Self {
        let (arguments, variables, preloads) = Default::default();
        Self { llama: "llama", model: Some(model.into()), arguments, variables, preloads }
    }

    /// With the server of another build in `.deps`.
    pub fn llama(self, llama: &'static str) -> Self {
        Self { llama, ..self }
    }

    /// With another model.
    pub fn model(mut self, path: &Path) -> Self {
        self.model = Some(path.into());
        self
    }

    /// Without a model, which makes it a router.
    pub fn without_model(mut self) -> Self {
        self.model = None;
        self
    }

    /// With more arguments, which override earlier ones.
    pub fn args(mut self, arguments: &str) -> Self {
        self.arguments.extend(arguments.split_whitespace().map(OsString::from));
        self
    }

    /// With an option whose value is a path.
    pub fn path(mut self, option: &str, path: &Path) -> Self {
        self.arguments.extend([option.into(), path.into()]);
        self
    }

    /// With a variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.into(), value.as_ref().into()));
        self
    }

    /// With Vulkan as its only device.
    pub fn on_vulkan(self) -> Self {
        vulkan_variables().into_iter().fold(self, |launch, (name, value)| launch.env(name, value))
    }

    /// With a library behind kvkeep in `LD_PRELOAD`.
    pub fn preload(mut self, library: &Path) -> Self {
        self.preloads.push(library.into());
        self
    }

    /// Starts it without kvkeep.
    pub fn stock(&self) -> Server {
        self.start(|server| Command::new(server))
    }

    /// The same, unless it ends before it listens, as when it cannot load its model.
    pub fn try_stock(&self) -> Option<Server> {
        self.try_start(|server| Command::new(server)).ok()
    }

    /// Starts it under `kvkeep run`.
    pub fn cached(&self, cache: &Cache) -> Server {
        self.cached_with(cache, "")
    }

    /// Starts it under `kvkeep run OPTIONS`.
    pub fn cached_with(&self, cache: &Cache, options: &str) -> Server {
        self.start(|server| cache.run(options, server))
    }

    /// Starts it with a command of the caller's, which gets the server's path.
    pub fn start(&self, command: impl Fn(&Path) -> Command) -> Server {
        // The one that has ended prints its log in the panic.
        self.try_start(command).unwrap_or_else(|_ended| panic!("the server did not start"))
    }

    fn try_start(&self, command: impl Fn(&Path) -> Command) -> Result<Server, Box<Server>> {
        loop {
            let mut server = self.spawn(command(&dependency(self.llama).join("bin/llama-server")));
            // Another test may have taken the port, so the answer has to come from our process.
            let ours = |server: &Server| server.log().contains("listening on");
            server.wait_until("start", |server| ours(server) || server.has_exited());
            if ours(&server) {
                server
                    .wait_until("load", |server| server.request("/health", None)["status"] == "ok");
                // A signal is lost if it comes before the loop that answers this has begun.
                server.request("/slots", None);
                return Ok(server);
            }
            if !server.log().contains("couldn't bind") {
                return Err(Box::new(server));
            }
        }
    }

    fn spawn(&self, mut command: Command) -> Server {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        drop(listener);
        let files = tempfile::tempdir().unwrap();
        let [log, ..] =
            ["log", "count", "pause"].map(|name| File::create(files.path().join(name)).unwrap());
        if let Some(model) = &self.model {
            command.arg("-m").arg(model);
        }
        command.args(["--host", "127.0.0.1", "--port", &port.to_string()]);
        command.args(&self.arguments).envs(self.variables.iter().cloned());
        command.env("COUNT_FILE", files.path().join("count"));
        command.env("PAUSE_FILE", files.path().join("pause"));
        command.env("HOLD_FILE", files.path().join("hold"));
        command.env("LD_PRELOAD", std::env::join_paths(&self.preloads).unwrap());
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.max_idle_connections(0).timeout_global(Some(TIMEOUT)).build().into();
        Server { child: command.spawn().unwrap(), port, files, agent }
    }
}

impl Server {
    /// Four greedy tokens behind a prompt, with their log-probabilities.
    pub fn complete(&self, prompt: &[Token]) -> Reply {
        self.complete_with(prompt, json!({}))
    }

    /// The same, with other values for some fields of the request.
    pub fn complete_with(&self, prompt: &[Token], fields: Value) -> Reply {
        let before = self.counted();
        let answer = self.request("/completion", Some(&Self::completion(json!(prompt), fields)));
        Reply::new(answer, self.counted() - before)
    }

    /// The request that [`Self::complete_with`] sends.
    pub fn completion(prompt: Value, fields: Value) -> Value {
        let mut request = json!({
            "prompt": prompt, "n_predict": 4, "n_probs": 20,
            "temperature": 0, "ignore_eos": true, "return_tokens": true,
        });
        request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        request
    }

    /// A GET, or with a body a POST. An error comes back as the server's own JSON for it.
    pub fn request(&self, path: &str, body: Option<&Value>) -> Value {
        self.try_request(path, body).unwrap()
    }

    /// The same, for a server that may die.
    pub fn try_request(&self, path: &str, body: Option<&Value>) -> io::Result<Value> {
        Ok(serde_json::from_reader(self.send(path, body)?.into_reader())?)
    }

    /// The events of a streamed reply, or the one value of any other.
    pub fn events(&self, path: &str, body: &Value) -> Vec<Value> {
        let text = self.send(path, Some(body)).unwrap().read_to_string().unwrap();
        let values = text.lines().map(|line| line.trim_start_matches("data: "));
        values.filter_map(|value| serde_json::from_str(value).ok()).collect()
    }

    fn send(&self, path: &str, body: Option<&Value>) -> io::Result<ureq::Body> {
        let url = format!("http://127.0.0.1:{}{path}", self.port);
        let response = match body {
            Some(body) => self.agent.post(url).send(body.to_string()),
            None => self.agent.get(url).call(),
        };
        Ok(response.map_err(io::Error::other)?.into_body())
    }

    /// Sends a completion that takes at least `batches` batches, and hangs up so that the server
    /// runs just that many. It needs the `pause` preload.
    pub fn hang_up(&mut self, request: &Value, batches: u64) -> io::Result<()> {
        let pause = File::options().write(true).open(self.files.path().join("pause")).unwrap();
        pause.set_len(batches + 1).unwrap();
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?;
        let body = request.to_string();
        let head = format!("Host: 127.0.0.1\r\nContent-Length: {}", body.len());
        write!(socket, "POST /completion HTTP/1.1\r\n{head}\r\n\r\n{body}")?;
        // An error or a crash may end the request sooner.
        socket.set_nonblocking(true)?;
        let has_ended = || !socket.peek(&mut [0]).is_err_and(|e| e.kind() == ErrorKind::WouldBlock);
        self.wait_until("pause", |_| pause.metadata().unwrap().len() == 1 || has_ended());
        // The server closes its side once it has queued the cancellation.
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.shutdown(Shutdown::Write)?;
        socket.read_to_end(&mut Vec::new())?;
        pause.set_len(0)
    }

    /// Makes it stop inside the decode in which its count reaches `tokens`. It needs the `hold`
    /// preload.
    pub fn hold_at(&self, tokens: usize) {
        fs::write(self.files.path().join("hold"), vec![0; tokens + self.tested()]).unwrap();
    }

    /// Lets it go on from there.
    pub fn release(&self) {
        fs::remove_file(self.files.path().join("hold")).unwrap();
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits until no slot is at work.
    pub fn wait_until_idle(&mut self) -> io::Result<()> {
        let is_busy = |slots: Value| {
            slots.as_array().unwrap().iter().any(|slot| slot["is_processing"] == true)
        };
        self.wait_until("rest", |server| !server.try_request("/slots", None).is_ok_and(is_busy));
        self.try_request("/slots", None).map(drop)
    }

    /// All tokens that it has really computed, but for those of kvkeep's tests.
    pub fn counted(&self) -> usize {
        let all = fs::metadata(self.files.path().join("count")).unwrap().len() as usize;
        all.saturating_sub(self.tested())
    }

    /// The tokens that kvkeep says it has computed to test its contexts.
    pub fn tested(&self) -> usize {
        tested_tokens(&self.lines())
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// A number from one of its files in `/proc`, such as `rchar` from `io`.
    pub fn process_figure(&self, file: &str, name: &str) -> u64 {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.child.id())).unwrap();
        let line = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        line.unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    /// The processor time that its live threads have used.
    pub fn cpu_time(&self) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
        let nanos = threads.filter_map(|thread| {
            let figures = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
            figures.split(' ').next()?.parse::<u64>().ok()
        });
        Duration::from_nanos(nanos.sum())
    }

    /// What kvkeep has logged.
    pub fn lines(&self) -> Vec<String> {
        our_lines(&self.log())
    }

    /// How many of kvkeep's lines have `text` in them.
    pub fn logged(&self, text: &str) -> usize {
        self.lines().iter().filter(|line| line.contains(text)).count()
    }

    /// The most tokens between two checkpoints, as kvkeep has logged it.
    pub fn checkpoint_interval(&self) -> usize {
        let log = self.log();
        let (before, _) = log.split_once(" tokens apart").expect("the model has no checkpoints");
        before.rsplit(' ').next().unwrap().parse().unwrap()
    }

    /// Shuts it down cleanly.
    pub fn stop(self) {
        // llama-server's signal handler takes a lock, which its thread holds at times just behind a reply.
        let stat = format!("/proc/{}/stat", self.child.id());
        let is_running = || fs::read_to_string(&stat).is_ok_and(|it| it.contains(") R "));
        for _ in (0..100).take_while(|_| is_running()) {
            thread::sleep(Duration::from_millis(1));
        }
        self.stop_with(Signal::TERM);
    }

    /// The same with another signal.
    pub fn stop_with(mut self, signal: Signal) {
        self.signal(signal);
        self.wait_until("stop", Self::has_exited);
        assert!(self.child.wait().unwrap().success(), "the server did not exit cleanly");
        assert_eq!(self.logged("internal error"), 0);
    }

    /// Waits for something to happen.
    pub fn wait_until(&mut self, what: &str, done: impl Fn(&mut Self) -> bool) {
        wait_until(what, || done(self));
    }

    fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// All that it has logged, with kvkeep's lines.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.files.path().join("log")).unwrap()).into()
    }
}

/// Waits for a server to do something.
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < TIMEOUT, "the server does not {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            let log = self.log();
            let tail = Vec::from_iter(log.lines().rev().take(15));
            eprintln!("--- kvkeep: {:#?}\n--- the server's log ends with:", self.lines());
            tail.iter().rev().for_each(|line| eprintln!("{line}"));
        }
    }
}
