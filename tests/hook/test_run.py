import signal
import subprocess

import pytest

RUN = ("-m", "porttool", "run")
REPORT = """
import sys
print(__name__, __file__, __package__, sys.argv, sys.path, sorted(globals()), "click" in sys.modules)
print(sys.stdin.read())
"""


def outcome(done):
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["folder/report.py", "-m", "--help", "--", "two words"],
        ["-m", "folder.report", "-x"],
        ["folder"],
        ["status.py"],
        ["fails.py"],
        ["broken.py"],
        ["absent.py"],
        ["-m", "absent"],
        ["-", "argument"],
    ],
    ids=" ".join,
)
def test_behaves_like_python(without_torch, command):
    without_torch.write("folder/report.py", REPORT)
    without_torch.write("folder/__main__.py", REPORT)
    without_torch.write("status.py", "raise SystemExit(7)")
    without_torch.write("fails.py", "def divide():\n    1 / 0\ndivide()")
    without_torch.write("broken.py", "def")
    typed = "import sys; print(sys.argv)"
    assert outcome(without_torch.call(*RUN, *command, input=typed)) == outcome(
        without_torch.call(*command, input=typed)
    )


def test_the_program_and_its_children_get_flowcompat(with_torch):
    source = """
        import multiprocessing, subprocess, sys
        import torch

        def report():
            print(torch.__name__, "libcst" in sys.modules, flush=True)

        if __name__ == "__main__":
            report()
            child = multiprocessing.get_context("spawn").Process(target=report)
            child.start()
            child.join()
            subprocess.run([sys.executable, "-c", "import program; program.report()"])
        """
    assert with_torch.check(source, *RUN).splitlines() == ["flowcompat False"] * 3


def test_another_environment_is_left_alone(with_torch, torchless_executable):
    source = f"""
        import subprocess
        subprocess.run([{torchless_executable!r}, "-c", "import mock_torch; print(mock_torch.is_enabled())"])
        """
    assert with_torch.check(source, *RUN) == "False\n"


def test_the_users_sitecustomize_still_runs(without_torch):
    without_torch.write("custom/sitecustomize.py", "OWN = True")
    without_torch.write(
        "program.py", "import sys, mock_torch; print(sys.modules['sitecustomize'].OWN, mock_torch.is_enabled())"
    )
    environment = without_torch.environment
    environment["PYTHONPATH"] += f":{without_torch.folder / 'custom'}"
    assert without_torch.call(*RUN, "program.py", env=environment).stdout == "True True\n"


def test_ctrl_c_gives_one_traceback(without_torch):
    without_torch.write("waits.py", "import time\nprint(flush=True) or time.sleep(60)")
    with subprocess.Popen(
        [without_torch.executable, *RUN, "waits.py"],
        cwd=without_torch.folder,
        env=without_torch.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        errors = process.stderr.read()
    assert process.returncode == -signal.SIGINT
    assert errors.count('File "') == 1 and errors.endswith("KeyboardInterrupt\n")
