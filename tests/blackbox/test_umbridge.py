"""Tests against the umbridge package's server."""

import asyncio
import base64
import socket
import threading
from functools import partial

import numpy as np
import pytest
import yaml
from click.testing import CliRunner

from tests.blackbox.programs import (
    build_simulator,
    evaluate_once,
    evaluate_rows,
    make_indexed_rows,
    wait_until,
)
from zoapmc.blackbox.seeds import compute_query_seed
from zoapmc.commands import main
from zoapmc.errors import JobError, RunError

umbridge = pytest.importorskip("umbridge")
web = pytest.importorskip("aiohttp.web")


class Model(umbridge.Model):
    def __init__(self, name, inputs, outputs, function):
        super().__init__(name)
        self.get_input_sizes, self.get_output_sizes = lambda config: inputs, lambda config: outputs
        self.function = function

    def supports_evaluate(self):
        return True

    def __call__(self, parameters, config):
        return self.function(*parameters, **config)


BARRIER = threading.Barrier(4, timeout=60)
ENTERED = threading.Event()
RELEASE = threading.Event()
MODELS = [
    Model("forward", [2], [2], lambda x, scale=1: [[scale * value for value in x]]),
    Model("pair", [2, 1], [1, 1], lambda x, rate: [[sum(x)], rate]),
    Model("nan", [2], [2], lambda x: [[x[0], [1.0, float("nan"), -float("inf")][int(x[0])]]]),
    Model("raises", [2], [2], lambda x: [[1 / x[0], 0]]),
    Model("concurrent", [2], [2], lambda x: (BARRIER.wait(), [x])[1]),
    Model("hangs", [2], [2], lambda x: (ENTERED.set(), RELEASE.wait(), [x])[2]),
]
CREDENTIALS = []


async def record_credentials(request, response):
    CREDENTIALS.append(request.headers.get("Authorization"))


@pytest.fixture(scope="module")
def server_section():
    def stop():
        raise web.GracefulExit

    loop, listener, run_app = asyncio.new_event_loop(), socket.create_server(("127.0.0.1", 0)), web.run_app
    with pytest.MonkeyPatch.context() as patch:
        # By default, the server would listen on every interface.
        options = {"sock": listener, "loop": loop, "handle_signals": False, "print": None}

        def run_recording_credentials(app, port):
            app.on_response_prepare.append(record_credentials)
            run_app(app, **options)

        patch.setattr(web, "run_app", run_recording_credentials)
        thread = threading.Thread(target=partial(umbridge.serve_models, MODELS, max_workers=8), daemon=True)
        thread.start()
        yield {"type": "umbridge", "url": f"http://127.0.0.1:{listener.getsockname()[1]}", "retries": 0}
        RELEASE.set()
        loop.call_soon_threadsafe(stop)
        thread.join()


def test_inputs_and_config_are_sent_exactly(tmp_path, server_section):
    x = np.random.default_rng(0).normal(size=(5, 2))
    with build_simulator(tmp_path, server_section | {"config": {"scale": 3}}) as simulator:
        np.testing.assert_array_equal(evaluate_rows(simulator, x).outputs, 3 * x)


@pytest.mark.parametrize("parts", [{"a": [[1.0, 2.0]], "b": [5.0]}, {"x": [[1.0, 2.0, 5.0]]}])
def test_parts_are_split_into_the_models_inputs(tmp_path, server_section, parts):
    shapes = {name: np.shape(values)[1:] for name, values in parts.items()}
    with build_simulator(tmp_path, server_section | {"model": "pair"}, shapes) as simulator:
        assert evaluate_rows(simulator, parts).outputs.tolist() == [[3, 5]]


def test_requests_run_concurrently(tmp_path, server_section):
    batch_result = evaluate_once(tmp_path, server_section | {"model": "concurrent", "workers": 4}, 8)
    np.testing.assert_array_equal(batch_result.outputs, make_indexed_rows(8))


def test_a_bare_nan_fails_the_query_if_it_is_observed(tmp_path, server_section):
    with build_simulator(tmp_path, server_section | {"model": "nan"}) as simulator:
        assert evaluate_rows(simulator, make_indexed_rows(3)).outputs[:, 0].isnan().tolist() == [
            False,
            True,
            True,
        ]
        assert evaluate_rows(simulator, make_indexed_rows(3), observed=np.array([True, False])).outputs[
            :, 0
        ].tolist() == [
            0,
            1,
            2,
        ]


def test_a_500_without_json_is_a_failed_query(tmp_path, server_section):
    batch_result = evaluate_once(tmp_path, server_section | {"model": "raises"}, 2)
    np.testing.assert_array_equal(batch_result.outputs, [[np.nan, np.nan], [1, 0]])
    assert "status 500" in batch_result.failure_message


def test_timeout_is_reported(tmp_path, server_section):
    assert (
        "simulator.timeout"
        in evaluate_once(tmp_path, server_section | {"model": "hangs", "timeout": 0.1}).failure_message
    )


def test_close_aborts_a_request_without_a_timeout(tmp_path, server_section):
    with build_simulator(
        tmp_path, server_section | {"model": "hangs"}, has_work_directory=False
    ) as simulator:
        ENTERED.clear()
        threading.Thread(target=lambda: (wait_until(ENTERED.is_set), simulator.close())).start()
        assert evaluate_rows(simulator, make_indexed_rows(1)).outputs is None


def test_wrong_model_or_input_size_is_rejected(tmp_path, server_section):
    with pytest.raises(JobError, match="did you mean 'forward'"):
        build_simulator(tmp_path, server_section | {"model": "foward"})
    with pytest.raises(JobError, match=r"sizes \[2, 1\], but the unknown has \[1, 2\]"):
        build_simulator(tmp_path, server_section | {"model": "pair"}, {"b": (), "a": (2,)})


def test_unreachable_server_raises_run_error(tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(RunError, match="No response"):
            build_simulator(
                tmp_path, {"type": "umbridge", "url": f"http://127.0.0.1:{reserved.getsockname()[1]}"}
            )


def test_seed_placeholder_in_config_is_replaced(tmp_path, server_section):
    batch_result = evaluate_once(tmp_path, server_section | {"config": {"scale": "{seed}"}}, 2)
    assert batch_result.outputs[1, 0] == compute_query_seed(0, 1)


def test_credentials_are_sent_and_never_shown_or_stored(tmp_path, server_section, monkeypatch):
    def invoke_cli(line):
        run = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert "hunter" not in run.output
        return run.exit_code

    monkeypatch.chdir(tmp_path)
    url = server_section["url"].replace("//", "//me:hunter%402@")
    np.save("y.npy", [1.0, 2.0])
    job = {
        "unknown": {"shape": [2]},
        "simulator": server_section | {"url": url},
        "measurement": {"file": "y.npy", "noise_std": 0.1},
        "prior": {"type": "normal"},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    (tmp_path / "batch.yaml").write_text(
        yaml.safe_dump({"jobs": [{"job": "job.yaml"}], "sweep": {"simulator.url": [url]}})
    )
    CREDENTIALS.clear()
    assert invoke_cli("check job.yaml") == invoke_cli("batch batch.yaml -o out") == 0
    assert set(CREDENTIALS) == {f"Basic {base64.b64encode(b'me:hunter@2').decode()}"}
    assert invoke_cli("check job.yaml --set simulator.model=absent") == 2
    assert invoke_cli(f"check job.yaml --set simulator.url={url}/absent") == 1
    assert invoke_cli(f"check job.yaml --set simulator.url={url.replace('%40', '/')}") == 2
    for path in (tmp_path / "out").rglob("*"):
        assert "hunter" not in path.name and not (path.is_file() and b"hunter" in path.read_bytes())
