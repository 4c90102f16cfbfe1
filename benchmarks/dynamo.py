"""What a cold build and an edit cost under the default front end."""

from collections import defaultdict

from benchmarks.subject import Subject, checked, with_residents

# Its multiplies need no conversion, so each edit tests the new op and the whole graph.
WORK_OF_AN_EDIT = True, 2, 2


def measure_dynamo(subject: Subject, repeats: int) -> dict[str, list[float]]:
    found = defaultdict(list)
    for _ in range(repeats):
        floor = subject.floor().seconds
        found["Floor, s"].append(floor)
        found["Cold build, `compile`, s"].append(subject.cold().seconds)
        subject.build("fit", environ=with_residents())  # the build before the edit, which leaves them running
        first, whole = subject.after_edit("fit")
        edited = checked(whole, WORK_OF_AN_EDIT)
        found["After an edit, to that module's verdict, s"].append(first)
        found["After an edit, to the end, s"].append(edited)
        found["To that module's verdict ÷ floor"].append(first / floor)
        found["To the end ÷ floor"].append(edited / floor)
    return found
