"""The pages, in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

import interp_unlearn as iu
from helpers.facts import FORGET_FACTS
from interp_unlearn.cli import app

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")

AWKWARD = " <s>'\"</script><img src=x>\n🦉 語 $^$?"


@pytest.fixture(scope="module")
def directory(tmp_path_factory, finetuned_directory):
    directory = tmp_path_factory.mktemp("pages")
    # Only a model that leaks has questions to follow, so this tiny one learns awkward questions.
    records = [question | {"question": question["question"] + AWKWARD} for question in FORGET_FACTS[::2]]
    (directory / "q.json").write_text(json.dumps(records))
    model = str(iu.unlearn(finetuned_directory, records, out=directory / "model", method="finetune", lr=3e-3).path)
    iu.steering_vector(iu.load_model(model), FORGET_FACTS[:2], layer=2).save(directory / "v.safetensors")
    shared = [
        "--model",
        model,
        "--base",
        model,
        "--questions",
        str(directory / "q.json"),
        "--twins",
        "2",
        "--overwrite",
    ]
    hooks = ["--hook", "blocks.1.attn.hook_pattern", "--hook", "mlp_out", "--vector", str(directory / "v.safetensors")]
    for command in (["audit"], ["attribute", "--show", "1", *hooks]):
        result = CliRunner().invoke(app, [*command, *shared, "--out", str(directory)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    return directory


@pytest.mark.parametrize(("name", "views"), [("report.html", 8), ("attribution.html", 6)])
def test_a_page_colours_tokens_by_layer_offline_and_keeps_text_as_text(directory, name, views):
    assert (directory / name).read_text().count("var CircuitsVis=") == 1
    faults = []
    requests = []
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto((directory / name).as_uri())
        expect(page.locator(".tokens")).to_have_count(views)
        view = page.locator(".tokens").first
        expect(view.locator(".panel")).to_have_count(2)

        def get_colors(layer):
            view.locator("select").select_option(layer)
            expect(view.locator(".colored-tokens")).to_have_count(2)
            return view.locator("span[style]").evaluate_all("all => all.map(span => span.style.backgroundColor)")

        assert get_colors("1") != get_colors("4") and len(set(get_colors("1"))) > 2
        displayed = view.locator(".panel").first.text_content().replace("\xa0", " ").replace("␣", " ")
        assert AWKWARD.replace("\n", "↵") in displayed.replace("⋯", "")
        assert not page.locator("s, img[src=x]").count()
        assert page.locator("img").evaluate_all("all => all.every(image => image.naturalWidth > 0)")
    assert not faults and requests == [(directory / name).as_uri()]
