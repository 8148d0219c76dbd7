"""Renders an inspection as one HTML page, which loads nothing and runs no script."""

from pathlib import Path
from typing import Any

import jinja2

from autodeploy.core.outputs import RequestOutput
from autodeploy.inspect import step_picture
from autodeploy.inspect.inspection import Inspection
from autodeploy.inspect.summary import remapping_lines
from autodeploy.inspect.tree_picture import draw_trees


def render_page(inspection: Inspection, result: RequestOutput | None = None, tokenizer: Any = None) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    return environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        inspection=inspection,
        picture=step_picture.draw_step(list(inspection.steps.values()), inspection.captured),
        box_width=step_picture.WIDTH,
        box_height=step_picture.HEIGHT,
        differences={graph: inspection.differences(graph) for graph in inspection.listings},
        remappings={role: list(remapping_lines(remapping)) for role, remapping in inspection.remappings.items()},
        result=result,
        prompt=result and tokenizer.decode(result.prompt_token_ids),
        trees=result and draw_trees(result, tokenizer),
    )
