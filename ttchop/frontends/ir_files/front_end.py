"""The front end for ready-made IR. Its worker reads the files, so it has no exporter."""

from ttchop.frontends.interface import FrontEnd

FRONT_END = FrontEnd()
