"""Renders an inspection as one HTML page, which loads nothing and runs no script."""

from pathlib import Path

import jinja2

from autodeploy.inspect import profile_tables, step_picture
from autodeploy.inspect.answer import Answer
from autodeploy.inspect.difference import difference_lines, folded
from autodeploy.inspect.inspection import Inspection
from autodeploy.inspect.profile import Profile
from autodeploy.inspect.step_sections import sections
from autodeploy.inspect.summary import remapping_lines
from autodeploy.inspect.tree_picture import draw_tree


def render_page(inspection: Inspection, answer: Answer | None, profile: Profile | None) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    shown = sections(list(inspection.steps.values()), inspection.models, inspection.captured)
    return environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        inspection=inspection,
        picture=step_picture.draw_step(shown),
        box_height=step_picture.HEIGHT,
        differences={
            graph: {name: difference_lines(folded(inspection.difference(graph, name))) for name in listings}
            for graph, listings in inspection.listings.items()
        },
        remappings={role: list(remapping_lines(remapping)) for role, remapping in inspection.remappings.items()},
        answer=answer,
        trees=answer and list(map(draw_tree, answer.trees)),
        profile=profile,
        tables=profile_tables,
    )
