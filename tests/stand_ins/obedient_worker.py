"""A worker module that runs the Python that it is sent: its setup in the server, and the rest in a worker."""


def prepare(channel):
    exec(channel.receive(str), {})


def serve(channel):
    while True:
        names = {}
        exec(channel.receive(str), names)
        channel.send(names.get("answer"))
