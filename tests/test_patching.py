from lightning_ddp_guard._patching import Patches


class Base:
    def greet(self):
        return "hello"


class Child(Base):
    pass


def test_undo_restores_own_and_inherited_attributes_exactly():
    before, patches = (dict(vars(Base)), dict(vars(Child))), Patches()
    for owner in (Base, Child, Child):
        patches.wrap(owner, "greet", lambda greet, instance, args, kwargs: greet() + "!")
    assert Child().greet() == "hello!!!"
    patches.undo()
    assert (dict(vars(Base)), dict(vars(Child))) == before


def test_a_later_patch_of_somebody_elses_is_kept():
    child, patches = Child(), Patches()
    patches.set(child, "greet", lambda: "ours")
    child.greet = lambda: "theirs"
    patches.undo()
    assert child.greet() == "theirs"


def test_an_intercepted_object_holds_nothing_of_ours_and_its_siblings_are_left_alone():
    ours, other, patches = Child(), Child(), Patches()
    patches.intercept(ours, "greet", lambda proceed: proceed().upper())
    assert (ours.greet(), other.greet(), vars(ours)) == ("HELLO", "hello", {})
    patches.undo()
    assert ours.greet() == "hello"
