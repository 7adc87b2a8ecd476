"""The scene graph generation tasks."""

from enum import StrEnum

from sgg.data_prep.errors import InputError


class Task(StrEnum):
    """A model's input: ground-truth boxes and labels, ground-truth boxes, or only the image."""

    PREDCLS = "predcls"
    SGCLS = "sgcls"
    SGDET = "sgdet"
    SKETCH = "sketch"  # for sketch recognition runs and results, which have no graphs

    @classmethod
    def of_graphs(cls) -> list["Task"]:
        return [cls.PREDCLS, cls.SGCLS, cls.SGDET]

    @classmethod
    def parse(cls, name: str) -> "Task":
        if name.strip().lower() not in cls.of_graphs():
            raise InputError(f"There is no task {name!r}. Use {', '.join(cls.of_graphs())}.")
        return cls(name.strip().lower())

    @property
    def heading(self) -> str:
        return {"predcls": "PredCls", "sgcls": "SGCls", "sgdet": "SGDet", "sketch": ""}[self]
