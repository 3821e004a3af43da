"""The recipes of docs/frameworks.md, each with the framework itself."""

import os
import re
import sys

import pytest

from support import ROOT
from support.projects import Project

pytestmark = pytest.mark.slow
PAGE = (ROOT / "docs/frameworks.md").read_text()


def recipe(framework):
    (section,) = re.findall(rf"^## {framework}\n(.*?)(?=^## |\Z)", PAGE, re.S | re.M)
    return dict(re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```", section, re.S | re.M))


@pytest.fixture
def database(cluster):
    with cluster.scratch_database(extension=False) as empty:
        yield empty


@pytest.fixture
def project(tmp_path, cluster, database):
    return Project(tmp_path, cluster, database)


def assert_follows(session, orders="orders"):
    session.execute(f"INSERT INTO {orders} (customer, amount) VALUES ('cy', 7)")
    assert session.value("SELECT trickle.wait_until_fresh('totals')")
    assert session.rows("TABLE totals") == [("cy", 7)]


def test_django(project, database, session):
    files, admin = recipe("Django"), f"{sys.executable} -m django"
    project.environment["DJANGO_SETTINGS_MODULE"] = "settings"
    settings = f"""SECRET_KEY, INSTALLED_APPS, DEFAULT_AUTO_FIELD = "x", ["shop"], "django.db.models.BigAutoField"
DATABASES = {{"default": {{"ENGINE": "django.db.backends.postgresql", "NAME": "{database.name}"}}}}"""
    project.write({"settings.py": settings, "shop/__init__.py": "", "shop/models.py": files["shop/models.py"]})
    project.run(f"{admin} makemigrations shop")
    flushing = "\nfrom django.test import TransactionTestCase\nclass Flushed(TransactionTestCase):\n"
    files["shop/tests.py"] += flushing + "".join(f"    test_{n} = Totals.test_sums_orders\n" for n in (1, 2))
    project.write(files)
    project.run(f"{admin} migrate")
    project.write({"shop/models.py": files["shop/models.py"].replace("models.IntegerField", "models.BigIntegerField")})
    project.run(f"{admin} makemigrations")
    assert "total" not in project.read("shop/migrations/0003*.py").split("operations")[1].lower()
    project.run(f"{admin} migrate")
    assert_follows(session, "shop_order")
    assert "Ran 3 tests" in project.run(f"{admin} test --noinput")
    project.run(f"{admin} migrate shop zero")


def test_rails(project, database, session):
    (setting,) = re.findall(r"^config\.active_record.*", PAGE, re.M)
    project.write(
        {
            "config/boot.rb": "",
            "config/application.rb": f"""require "logger"; require "rails"; require "active_record/railtie"
                require "rails/test_unit/railtie"
                module Shop; class Application < Rails::Application
                    config.load_defaults 6.1; config.eager_load = false; config.secret_key_base = "x"; {setting}
                end; end""",
            "config/environment.rb": 'require_relative "application"; Rails.application.initialize!',
            "config/database.yml": f"development: {{adapter: postgresql, database: {database.name}}}\n"
            f"test: {{adapter: postgresql, database: {database.name}_test}}",
            "config.ru": "",
            "Rakefile": 'require_relative "config/application"; Rails.application.load_tasks',
            "bin/rails": '#!/usr/bin/ruby\nAPP_PATH = File.expand_path("../config/application", __dir__)\n'
            'require "logger"; require "pathname"; require "rails/commands"',
            "app/models/order.rb": "class Order < ActiveRecord::Base; end",
            "test/test_helper.rb": """ENV["RAILS_ENV"] = "test"; require_relative "../config/environment"
                require "rails/test_help"
                class ActiveSupport::TestCase; parallelize(workers: 2); fixtures :all; end""",
            "test/fixtures/orders.yml": "first: {customer: ada, amount: 1}",
            "test/fixtures/totals.yml": "first: {customer: nobody, total: 1}",
            **recipe("Rails"),
        }
    )
    rails = "bin/rails"
    (project.folder / rails).chmod(0o755)
    project.run(f"{rails} db:create db:migrate")
    project.run(f"{rails} generate migration AddNoteToOrders note:text")
    project.run(f"{rails} db:migrate")
    assert_follows(session)
    # The second time, it empties the databases that it has.
    for _ in range(2):
        assert "1 assertions, 0 failures, 0 errors" in project.run(f"{rails} test")
    project.run(f"{rails} db:truncate_all")
    assert session.rows("TABLE totals") == []


def test_alembic(project, database, session):
    files, alembic = recipe("Alembic"), f"{sys.executable} -m alembic"
    project.environment["DATABASE_URL"] = f"postgresql:///{database.name}"
    project.run(f"{alembic} init migrations")
    project.write({name: files[name] for name in ("models.py", "migrations/env.py")})
    project.run(f"{alembic} revision --autogenerate --rev-id 0001")
    project.write(files)
    project.run(f"{alembic} upgrade head")
    project.write({"models.py": files["models.py"].replace("    amount =", "    note = Column(Text)\n    amount =")})
    project.run(f"{alembic} revision --autogenerate --rev-id 0003")
    generated = project.read("migrations/versions/0003*.py")
    assert "add_column" in generated and "totals" not in generated
    project.run(f"{alembic} upgrade head")
    assert "1 passed" in project.run(f"{sys.executable} -m pytest")
    assert_follows(session)
    project.run(f"{alembic} downgrade base")


def test_drizzle(project, database, session):
    files, kit = recipe("Drizzle"), "node node_modules/drizzle-kit/bin.cjs"
    project.environment["DATABASE_URL"] = f"postgresql:///{database.name}"
    (project.folder / "node_modules").symlink_to(os.environ["TRICKLE_DRIZZLE"])
    project.write({"package.json": '{"type": "module"}', **{n: files[n] for n in ("schema.js", "drizzle.config.js")}})
    project.run(f"{kit} generate")
    project.run(f"{kit} generate --custom --name totals")
    project.write(files)
    project.run(f"{kit} migrate")
    project.write({"schema.js": files["schema.js"].replace("  amount:", "  note: text(),\n  amount:")})
    project.run(f"{kit} generate --name note")
    assert "totals" not in project.read("drizzle/0002_note.sql")
    project.run(f"{kit} migrate")
    project.run(f"{kit} push --force")
    assert "pass 1" in project.run("node --test totals.test.js")
    assert_follows(session)
