import numpy as np
import pytest
from neonish.callbacks.callbacks import Callbacks

import neonish
from neonish.backends import current_backend, gen_backend
from neonish.util.argparser import NeonArgparser, extract_valid_args
from tests.runs import small


def parse(line, gen_be=False, **options):
    parser = NeonArgparser("A script.", **{"default_config_files": []} | options)
    parser.add_argument("--depth", type=int, default=1)
    return parser.parse_args(gen_be, ["-b", "cpu", *line.split()])


def test_the_flags_start_a_backend_and_fit_callbacks(tmp_path):
    args = parse(f"-z 16 -r 3 -d f64 --caffe -eval 2 -e 1 -s {tmp_path}/m.prm --depth 4", True)
    backend = current_backend()
    assert (backend.name, backend.bsz, backend.rng_seed) == ("cpu", 16, 3)
    assert (backend.dtype, backend.compat_mode, args.depth) == (np.float64, "caffe", 4)
    model = small.model()
    small.fit(model, args.epochs, Callbacks(model, eval_set=small.data(), **args.callback_args))
    assert (tmp_path / "m.prm").exists()


def test_the_arguments_can_be_edited_before_the_backend_is_made():
    args = parse("--serialize", default_overrides={"batch_size": 64})
    assert (args.save_path, args.serialize, args.epochs) == ("neon_model.pkl", 1, 10)
    assert gen_backend(**extract_valid_args(args, gen_backend)).bsz == 64


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_the_command_line_overrides_a_file_and_that_the_default_file(tmp_path, encoding):
    (tmp_path / "default.cfg").write_text("epochs = 1\ndepth = 2\nhistory: 3\n")
    (tmp_path / "own.cfg").write_bytes(
        "\ufeff# mine\r\nepochs = 4  # few\r\ndepth=5\r\nno_progress_bar = true\r\n".encode(
            encoding
        )
    )
    args = parse(
        f"-c {tmp_path}/own.cfg -e 6", default_config_files=[str(tmp_path / "default.cfg")]
    )
    assert (args.history, args.depth, args.epochs, args.progress_bar) == (3, 5, 6, False)


def test_mistakes_are_named(tmp_path, capsys):
    (tmp_path / "own.cfg").write_text("\nepoks = 1\n")
    for line, message in ((f"-c {tmp_path}/own.cfg", "--epoks"), ("-u", "rounding")):
        with pytest.raises(SystemExit):
            parse(line)
        assert message in capsys.readouterr().err.splitlines()[-1]
    with pytest.raises(OSError, match=r"gone\.prm"):
        parse("--model_file gone.prm")


def test_work_dir_is_neons_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert NeonArgparser().work_dir == str(tmp_path / "nervana")


def test_a_script_replaces_an_earlier_run_only_with_overwrite(tmp_path):
    def script(line):
        args, model = parse(f"-s {tmp_path}/m.h5 {line}", True), small.linear()
        small.fit(model, args.epochs, Callbacks(model, **args.callback_args))

    script("-e 1")
    with pytest.raises(FileExistsError, match="--overwrite"):
        script("-e 1")
    script(f"-e 2 --model_file {tmp_path}/m.h5")
    script("-e 1 --overwrite")


@pytest.mark.parametrize("flag", ["-s", "-o", "-l"])
def test_a_file_that_a_script_reads_is_never_an_output(tmp_path, flag, capsys):
    (file := tmp_path / "own.cfg").write_text("epochs = 1\n")
    with pytest.raises(SystemExit):
        parse(f"-c {file} {flag} {file} --overwrite")
    assert "which is also --config" in capsys.readouterr().err


def test_display_is_always_shown_and_info_with_v(capsys, tmp_path):
    for line in ("", f"-v -l {tmp_path}/log.txt"):
        parse(line)
        neonish.logger.display("%d%% wrong", 3)
        neonish.logger.info("detail")
    lines = [line.partition(" - ")[2] for line in capsys.readouterr().err.splitlines()]
    assert lines == ["neonish - DISPLAY - 3% wrong"] * 2 + ["neonish - INFO - detail"]
    assert (tmp_path / "log.txt").read_text().count("\n") == 2
