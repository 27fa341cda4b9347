//! `tracer top` in a real terminal.

use std::fs;

use nix::sys::signal::Signal;

use crate::{bad_input::assert_refused, harm::is_unprobed, harness::*};

/// A tmux server with one 80 by 24 window, in which a shell runs `top` and then reports the
/// terminal's state.
struct Window {
    dir: TestDir,
}

impl Window {
    fn open(dir: TestDir, variables: &str, arguments: &str) -> Self {
        let top = format!(
            "{variables} sh -c 'echo $$ > pid; exec \"$@\"' - {} top {arguments}",
            binary().display()
        );
        let script = format!(
            "was=$(stty -g); {top}; echo status $?; until [ $was = $(stty -g) ]; do sleep 0.1; done; touch restored; read _"
        );
        let window = Self { dir };
        output(window.tmux("-f /dev/null new-session -d -x 80 -y 24 sh -c").arg(script));
        window
    }

    fn tmux(&self, line: &str) -> std::process::Command {
        let mut tmux = command(&format!("tmux -u -S socket {line}"));
        tmux.current_dir(&self.dir);
        tmux
    }

    fn screen(&self) -> String {
        output(&mut self.tmux("capture-pane -p"))
    }

    #[track_caller]
    fn wait_for(&self, part: &str) -> String {
        for _ in 0..600 {
            let screen = self.screen();
            if screen.contains(part) {
                return screen;
            }
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        panic!("no {part:?} in:\n{}", self.screen());
    }

    #[track_caller]
    fn press(&self, keys: &str, then: &str) -> String {
        output(&mut self.tmux(&format!("send-keys {keys}")));
        self.wait_for(then)
    }

    #[track_caller]
    fn assert_restored(&self, status: u8) {
        eventually("the modes are as they were", || self.dir.path("restored").exists());
        let state = || output(&mut self.tmux("display -p #{alternate_on}#{cursor_flag}"));
        eventually("the first screen and the cursor are back", || state() == "01\n");
        // After SIGKILL a separate process restores the terminal. The shell may print the status
        // before that, on the alternate screen, where it is lost.
        assert!(
            status == 137 || self.screen().contains(&format!("status {status}")),
            "{}",
            self.screen()
        );
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let _ = self.tmux("kill-server").output();
    }
}

#[test]
fn top_sorts_filters_drills_in_pauses_saves_and_follows_a_resize() {
    let target = Running::ready("processes leaks_steadily");
    let window = Window::open(
        TestDir::new(),
        "",
        &format!("-p {} --engine gate --record it.trace", target.pid()),
    );
    let screen = window.wait_for("heap-growth");
    let row = screen.lines().find(|line| line.starts_with('▶')).unwrap();
    assert!(
        row.contains(&format!("processes ({})", target.pid()))
            && row.contains('+')
            && row.ends_with('▆'),
        "{screen}"
    );
    assert!(
        screen.lines().count() == 24
            && screen.contains("▾live")
            && screen.trim_end().ends_with("q quit"),
        "{screen}"
    );
    window.press("?", "Pause the screen");
    window.press("Escape", "▾live");
    window.press("s", "▾growth");
    window.press("Enter", " of processes (");
    window.press("Enter", "▶ leaks_steadily (processes.c:");
    window.press("Enter", "  1  main (processes.c:");
    window.press("Left Left Left Tab Tab / n o n e Enter", "Nothing matches");
    window.press("Escape", "▶ leaks_steadily");

    let paused = window.press("p", "PAUSED");
    std::thread::sleep(std::time::Duration::from_millis(1500));
    assert_eq!(window.screen(), paused);
    for (size, part) in
        [("-x 130 -y 40", "last 30 s"), ("-x 12 -y 2", "Tab"), ("-x 80 -y 24", "last 10 s")]
    {
        output(&mut window.tmux(&format!("resize-window {size}")));
        window.wait_for(part);
    }
    eventually("the screen is drawn as before", || window.screen() == paused);

    let screen = window.press("w", "saved tracer-");
    let page = screen.split("saved ").nth(1).unwrap().trim();
    assert!(fs::read_to_string(window.dir.path(page)).unwrap().contains("leaks_steadily"));
    window.press("q", "recorded in it.trace");
    window.assert_restored(0);
    assert!(is_unprobed(target.pid()));
}

#[test]
fn terminal_is_restored_however_top_ends() {
    let target = Running::ready("processes leaks_steadily");
    for (end, status) in [
        (None, 0),
        (Some(Signal::SIGTERM), 0),
        (Some(Signal::SIGHUP), 0),
        (Some(Signal::SIGKILL), 137),
    ] {
        let window = Window::open(
            TestDir::new(),
            "",
            &format!("-p {} --no-record -o it.json", target.pid()),
        );
        window.wait_for("1 process");
        match end {
            Some(end) => signal(
                fs::read_to_string(window.dir.path("pid")).unwrap().trim().parse().unwrap(),
                end,
            ),
            None => drop(output(&mut window.tmux("send-keys C-c"))),
        }
        window.assert_restored(status);
    }
}

#[test]
fn top_groups_threads_and_ends_with_its_report_when_the_terminal_goes() {
    let mut target = Running::ready("service leaks_in_threads 40");
    let options = format!("-p {} --no-record --group-threads -o it.json", target.pid());
    let window = Window::open(TestDir::new(), "env --ignore-signal=HUP", &options);
    window.wait_for("1 process");
    target.resume();
    window.press("Tab", "worker* (40 threads)");
    output(&mut window.tmux("kill-server"));
    eventually("top has written its report", || {
        fs::metadata(window.dir.path("it.json")).is_ok_and(|it| it.len() > 0)
    });
}

#[test]
fn command_with_hostile_names_is_shown_as_text_and_without_colour_if_asked() {
    let dir = TestDir::new();
    fs::write(
        dir.path("script"),
        format!("echo noise; exec {} odd_names", programs().join("stacks-odd").display()),
    )
    .unwrap();
    let window = Window::open(dir, "NO_COLOR=1", "--no-record --log log -o it.json -- sh script");
    assert!(!window.wait_for("all have ended").contains("noise"));
    window.press("Tab", r"a;b\x1b[2J");
    window.press("Tab / x \\; y Enter", r#"x;y "<script>\x1b[31m"#);
    let styled = output(&mut window.tmux("capture-pane -p -e"));
    assert!(
        styled.contains("\x1b[1m") && !styled.contains("\x1b[38;") && !styled.contains("\x1b[36m"),
        "{styled:?}"
    );
    window.press("q", "status 0");
    assert_eq!(fs::read_to_string(window.dir.path("log")).unwrap(), "noise\n");
}

#[test]
fn top_needs_a_terminal() {
    assert_refused(&mut TestDir::new().tracer("top -- true"), 1, ["terminal", "tracer run"]);
}
