"""What the recorder sees and what it does not, as docs/keys.md lists it."""

import sqlite3
import sys

import pytest

from ttchop.deps import files
from ttchop.deps.declared import declare
from ttchop.records.manifest import Manifest

EDIT = "echo 2 > a"
TWO_VERSIONS = "mkdir v1 v2; echo 1 > v1/a; echo 1 > v2/a; ln -s v1 now"
MOVE_LINK, MOVED = "ln -sfn v2 now", "link now points elsewhere"
PACKAGE = "mkdir pkg; touch pkg/__init__.py; echo 1 > pkg/a"
ZIP = "mkdir -p src/pkg; cd src; touch pkg/__init__.py; echo {} > pkg/a; $PY -m zipfile -c ../lib.zip pkg"
FROM_ZIP = "sys.path.append('lib.zip')\n"
TOUCH, TOUCHED = "touch -d 2001-01-01 a", "the time of a changed"
LATIN = "\"$(printf 'caf\\351')\""

# name: (setup, the script, the change, how it is described). There is always a file "a".
SEEN = {
    "C open": ("", "libc.open(b'a', 0)", EDIT, "file a changed"),
    "C fopen of an absent file": ("", "libc.fopen(b'b', b'r')", "touch b", "file b now exists"),
    "C openat": (PACKAGE, "libc.openat(os.open('pkg', 0), b'a', 0)", "rm pkg/a", "file pkg/a is gone"),
    "C opendir": (PACKAGE, "libc.opendir(b'pkg')", "touch pkg/b", "folder pkg has other entries"),
    "C realpath": (TWO_VERSIONS, "libc.realpath(b'now/a', None)", MOVE_LINK, MOVED),
    "C with the GIL held": ("", "ctypes.PyDLL(None).open(b'a', 0)", EDIT, "file a changed"),
    "another thread": (
        "",
        "import threading\nt = threading.Thread(target=libc.open, args=(b'a', 0)); t.start(); t.join()",
        EDIT,
        "file a changed",
    ),
    "a child": (PACKAGE, "os.system('cd pkg; grep -q x a')", "echo 2 > pkg/a", "file pkg/a changed"),
    "a program": ("cp /bin/true p", "subprocess.run('./p')", "cp /bin/false p", "file p changed"),
    "a fork": ("", "os.wait() if os.fork() else (open('a'), os._exit(0))", EDIT, "file a changed"),
    "a child's compiled module": (
        "echo 1 > m.py; $PY -m compileall -q m.py",
        "subprocess.run([sys.executable, '-Sc', 'import m'])",
        "echo 2 > m.py",
        "file m.py changed",
    ),
    "dir_fd": (
        PACKAGE,
        "os.access('b', 0, dir_fd=os.open('pkg', 0))",
        "touch pkg/b",
        "file pkg/b now exists",
    ),
    "a listing by descriptor": (
        PACKAGE,
        "os.listdir(os.open('pkg', 0))",
        "touch pkg/b",
        "folder pkg has other entries",
    ),
    "an entry's kind": (
        PACKAGE,
        "os.scandir('pkg').close()",
        "rm pkg/a; mkdir pkg/a",
        "folder pkg has other entries",
    ),
    "an entry's size": ("", "[entry.stat() for entry in os.scandir()]", EDIT, "file a changed"),
    "resolve": (TWO_VERSIONS, "Path('now').resolve()", MOVE_LINK, MOVED),
    "realpath": (TWO_VERSIONS, "os.path.realpath('now/a')", MOVE_LINK, MOVED),
    "readlink": (TWO_VERSIONS, "os.readlink('now')", MOVE_LINK, MOVED),
    "a folder that becomes a link": (
        TWO_VERSIONS,
        "os.path.islink('v1')",
        "rm -r v1; ln -s v2 v1",
        "link v1 points elsewhere",
    ),
    "a link within a path": (
        f"{TWO_VERSIONS}; echo 2 > v2/a",
        "open('now/a')",
        MOVE_LINK,
        "file now/a changed",
    ),
    "the folder above a link": (
        "mkdir -p far/in; echo 1 > far/a; ln -s far/in now",
        "open('now/../a')",
        "echo 2 > far/a",
        "file a changed",
    ),
    "getmtime": ("", "os.path.getmtime('a')", TOUCH, TOUCHED),
    "st_mtime_ns": ("", "Path('a').stat().st_mtime_ns", TOUCH, TOUCHED),
    "a time by index": ("", "os.stat('a')[8]", TOUCH, TOUCHED),
    "an open file's time": ("", "os.fstat(os.open('a', 0)).st_mtime", TOUCH, TOUCHED),
    "an entry's time": ("", "max(os.scandir(), key=lambda entry: entry.stat().st_mtime)", TOUCH, TOUCHED),
    "get_data": (PACKAGE, "import pkgutil; pkgutil.get_data('pkg', 'a')", "rm pkg/a", "file pkg/a is gone"),
    "resources": (
        PACKAGE,
        "from importlib.resources import files; (files('pkg') / 'a').read_text()",
        "rm pkg/a",
        "file pkg/a is gone",
    ),
    "a zip import": (ZIP.format(1), FROM_ZIP + "import pkg", ZIP.format(2), "file lib.zip changed"),
    "a zip that appears": (
        "",
        FROM_ZIP + "import importlib.util; importlib.util.find_spec('pkg')",
        ZIP.format(1),
        "import lib.zip now exists",
    ),
    "a name in Latin-1": ("", "libc.open(b'caf\\xe9', 0)", f"touch {LATIN}", "file caf\\xe9 now exists"),
}

UNSEEN = {
    "a time that nothing looked at": ("", "open('a').read(), os.stat('a').st_size", TOUCH),
    "a file that native code only asks about": (
        "",
        "libc.access(b'b', 0); os.system('test -f b')",
        "touch b",
    ),
    "a time that native code looks at": ("", "os.system('test a -nt /')", TOUCH),
    "a time that is unpacked": ("", "*_, modified, _ = os.stat('a')", TOUCH),
    "a child's temporary link": ("", "os.system('ln -s a b; grep -q x b; rm b')", EDIT),
    "permissions": ("", "os.access('a', os.X_OK), os.stat('a').st_mode", "chmod +x a"),
    "a file that is only written": ("", "open('log', 'w').close()", "echo 2 > log"),
}


@pytest.mark.parametrize("name", SEEN)
def test_a_read_is_seen(folder, name):
    setup, script, change, described = SEEN[name]
    folder.shell(f"echo 1 > a\n{setup}")
    folder.record(script)
    assert (folder.edited_meanwhile(), folder.notes) == ([], [])
    folder.shell(change)
    assert described in folder.changes()


@pytest.mark.parametrize("name", UNSEEN)
def test_a_change_is_not_seen(folder, name):
    setup, script, change = UNSEEN[name]
    folder.shell(f"echo 1 > a\n{setup}")
    folder.record(script)
    folder.shell(change)
    assert folder.changes() == []


def test_variables_that_native_code_or_a_child_reads_are_not_seen(folder):
    folder.record("libc.getenv(b'BY_C'); os.system('echo $BY_CHILD'); os.getenv('BY_PYTHON')")
    assert [name for name in folder.manifest.variables if name.startswith("BY_")] == ["BY_PYTHON"]


def test_the_kernels_files_sockets_the_clock_and_random_numbers_leave_no_trace(folder):
    folder.record("""
        import socket, time
        ours, theirs = socket.socketpair()
        theirs.send(b"x"), ours.recv(1), time.time(), os.urandom(1)
        open("/proc/uptime").read(), os.path.exists("/sys/kernel"), libc.open(b"/dev/urandom", 0)
    """)
    read = [*folder.manifest.files, *folder.manifest.installed]
    assert not [path for path in read if path.startswith(("/proc", "/sys", "/dev", str(folder.path)))]


@pytest.mark.parametrize("journal", ["delete", "wal"])
@pytest.mark.parametrize("opening", ["'a b.db'", "'file:a%20b.db?mode=ro', uri=True"])
def test_a_database_is_seen_while_its_writer_stays_open(folder, opening, journal):
    writer = sqlite3.connect(folder.path / "a b.db", isolation_level=None)
    writer.executescript(f"pragma journal_mode = {journal}; create table t (x)")
    for _ in range(2):  # the first reader of a write-ahead log leaves its mark in the index
        folder.record(f"import sqlite3; sqlite3.connect({opening}).execute('select * from t').fetchall()")
    assert folder.edited_meanwhile() == []
    writer.execute("insert into t values (1)")
    assert f"file a b.db{'-wal' if journal == 'wal' else ''} changed" in folder.changes()
    writer.close()


def test_a_kernel_that_refuses_the_filter_gets_a_note_and_pythons_reads(folder):
    folder.shell("echo 1 > a; echo 1 > b")
    # A process can have one supervisor, so the kernel refuses the recorder's.
    outer = (
        "import subprocess, sys; from ttchop.deps.access_log import AccessLog;"
        "from ttchop.deps.worker.syscalls import Supervisor;"
        "others = [open('/dev/null') for _ in range(9)];"  # so that it takes no log for its own
        "Supervisor(AccessLog.create()).start(); sys.exit(subprocess.call(sys.argv[1:]))"
    )
    folder.record("open('a'), libc.open(b'b', 0)", before=[sys.executable, "-c", outer])
    folder.shell("echo 2 > a; echo 2 > b")
    assert folder.changes() == ["file a changed"]
    assert folder.manifest.blind and "refuses the seccomp filter" in folder.notes[0]


def test_a_file_that_changes_just_after_native_code_read_it(folder):
    folder.shell("echo 1 > a")
    folder.record("os.system('grep -q x a; echo 22 > a')")
    assert folder.edited_meanwhile() == ["file a changed"]


# Each leaves "w" behind, after writing and then reading it.
WRITERS = {
    "written": "Path('w').write_text(str(os.getpid())); open('w')",
    "asked about first": "os.path.exists('w'); Path('w').write_text(str(os.getpid())); open('w')",
    "tried first": "try:\n    open('w')\nexcept OSError:\n    Path('w').write_text('1'); open('w')",
    "downloaded": """
        if 'w' not in os.listdir() and not os.path.exists('w'):
            Path('w.part').write_text('1'); os.path.getmtime('w.part'); os.rename('w.part', 'w')
        libc.open(b'w', 0), os.path.getmtime('w'), os.path.getmtime('.')
    """,
    "linked": """
        if not os.path.islink('w'):
            os.makedirs('blobs/x'); Path('blobs/x/1').write_text('1'); os.symlink('blobs/x/1', 'w')
        open('w')
    """,
    "by a child": "os.path.exists('w') or os.system('echo 1 > w'); open('w')",
    "updated": "os.write(os.open('w', os.O_RDWR | os.O_CREAT), b'1')",
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_the_load_wrote_is_no_change_until_another_changes_it(folder, name):
    for _ in ("it is absent", "it is there"):
        folder.record(WRITERS[name])
        assert folder.edited_meanwhile() == folder.changes() == []
        kept = (folder.path / "w").read_text()
        folder.shell("echo other > w")
        assert "file w changed" in folder.changes()
        (folder.path / "w").write_text(kept)


def test_temporary_files_leave_nothing_in_the_manifest(folder):
    folder.record("""
        import tempfile
        with tempfile.TemporaryDirectory(dir=os.getcwd()) as made:
            os.system(f"mkdir {made}/in; echo 1 > {made}/in/w")
            open(f"{made}/in/w"), os.listdir(made), os.path.realpath(made), os.path.getmtime(made)
        with tempfile.NamedTemporaryFile(dir=os.getcwd()) as file:
            libc.open(os.fsencode(file.name), 0)
    """)
    manifest = folder.manifest
    named = [*manifest.files, *manifest.listings, *manifest.links, *manifest.times]
    assert [path for path in named if path.startswith(f"{folder.path}/")] == []
    assert folder.edited_meanwhile() == []


@pytest.mark.parametrize(
    "writing",
    [
        "tempfile.NamedTemporaryFile(dir='v1').close()",
        "tempfile.TemporaryFile(dir='v1').close()",
        "os.system('touch b; mv b v1; ln -s c v1; mkdir -p v1')",
        "os.symlink('v1', 'new')",
    ],
)
def test_writing_in_a_folder_does_not_make_its_other_files_the_loads_own(folder, writing):
    folder.shell(TWO_VERSIONS)
    folder.record(f"import tempfile\n{writing}\nopen('v1/a')")
    assert str(folder.path / "v1") not in folder.manifest.listings
    folder.shell("echo 2 > v1/a")
    assert folder.edited_meanwhile() == ["file v1/a changed"]


def test_a_file_that_is_read_through_a_temporary_link(folder):
    folder.shell(TWO_VERSIONS)
    folder.record("""
        import tempfile
        with tempfile.TemporaryDirectory() as made:
            os.symlink(os.path.abspath("v1"), f"{made}/weights")
            libc.open(os.fsencode(f"{made}/weights/a"), 0)
    """)
    assert folder.edited_meanwhile() == []
    folder.shell("echo 2 > v1/a")
    assert folder.changes() == ["file v1/a changed"]


def test_a_marker_that_the_load_leaves_for_the_next_one_has_that_one_made(folder):
    folder.record("os.path.exists('marker') or Path('marker').touch()")
    assert (folder.edited_meanwhile(), folder.changes()) == ([], ["file marker now exists"])


def test_an_input_that_the_load_overwrites_is_a_change_only_if_its_content_differs(folder):
    folder.shell("printf 1 > a; printf 1 > b")
    folder.record(
        "for name, added in (('a', ''), ('b', '1')):\n  Path(name).write_text(open(name).read() + added)"
    )
    assert folder.edited_meanwhile() == ["file b changed"]


def test_declared_links_are_followed_once_and_count_by_their_target(folder):
    folder.shell(f"{TWO_VERSIONS}; mkdir data; ln -s ../now data/sub; ln -s . data/loop; touch data/{LATIN}")
    folder.manifest = Manifest()
    declared = declare([str(folder.path / "data")], folder.manifest, None, str(folder.path))
    assert sorted(declared) == ["data/caf\\xe9", "data/loop ->", "data/sub ->", "data/sub/a"]
    folder.shell("echo 2 > v1/a")
    assert folder.changes() == ["file data/sub/a changed"]
    folder.shell("ln -sfn ../v2 data/sub")
    assert folder.changes() == ["link data/sub points elsewhere"]


def test_the_systems_files_that_native_code_opens_count_by_their_stamp_but_not_in_an_export(folder):
    folder.record("libc.open(b'/etc/passwd', 0)")
    assert folder.manifest.installed["/etc/passwd"].startswith(files.stamp("/etc/passwd"))
    folder.record("recorder.restart(); os.system('grep -q x /etc/passwd')")
    assert folder.manifest.installed == {} and "/etc/passwd" not in folder.manifest.files


def test_a_program_that_the_model_starts_can_gain_no_privileges(folder):
    folder.record("os.system('grep NoNewPrivs /proc/self/status > said')")
    assert (folder.path / "said").read_text().split() == ["NoNewPrivs:", "1"]


def test_a_file_written_in_the_tick_of_the_start_is_in_doubt(tmp_path):
    for number in range(200):
        started = files.clock()
        (path := tmp_path / str(number)).touch()
        assert files.stamp_when_loaded(str(path), started) == files.IN_DOUBT
