from django import forms

from dstackd.core.access import projects_of
from dstackd.core.models import Project, ProjectRole, User


def project_field(user: User, role: ProjectRole) -> "forms.ModelChoiceField[Project]":
    refusal = f"Choose a project in which you have the role '{role}'."
    return forms.ModelChoiceField(
        projects_of(user, role).order_by("name"),
        to_field_name="name",
        empty_label=None,
        error_messages={"invalid_choice": refusal},
    )
