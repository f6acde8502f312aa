"""Alembic, pandas, Flask-SQLAlchemy and SQLModel, each given nothing but the URL."""

import io

import flask
import flask_sqlalchemy
import pandas as pd
import pytest
import sqlalchemy as sa
import sqlmodel
from alembic.autogenerate import compare_metadata, produce_migrations
from alembic.migration import MigrationContext
from alembic.operations import Operations

from tests.support import LAYOUTS
from tests.support.shop_models import TABLES, Base


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    by_id = {"rule": "by_user", "key": "id"}
    others = dict.fromkeys(("readings", "post", "hero", "people"), by_id)
    return make_module_cluster({"by_user": LAYOUTS["one_each"]}, TABLES | others)


@pytest.fixture(scope="module")
def engines(cluster):
    engine_pair = sa.create_engine(cluster.reference_url), sa.create_engine(cluster.engine_url)
    yield engine_pair
    for engine in engine_pair:
        engine.dispose()


def test_alembic_autogenerates_the_tables_then_finds_no_drift(make_cluster):
    engine = sa.create_engine(make_cluster({"by_user": LAYOUTS["one_each"]}, TABLES).engine_url, poolclass=sa.NullPool)
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"compare_type": True})
        for operation in produce_migrations(context, Base.metadata).upgrade_ops.ops:
            for step in getattr(operation, "ops", [operation]):
                Operations(context).invoke(step)
        assert compare_metadata(context, Base.metadata) == []
        connection.exec_driver_sql("ALTER TABLE orders ADD extra INT")
        assert [change[0] for change in compare_metadata(context, Base.metadata)] == ["remove_column"]


def upgrade(op):
    people = op.create_table("people", sa.Column("id", sa.Integer, primary_key=True), sa.Column("name", sa.String(20)))
    op.bulk_insert(people, [{"id": n, "name": f"it's {n}%"} for n in range(1, 6)])
    op.add_column("people", sa.Column("boss", sa.Integer, server_default="1", comment="50% of the time"))
    op.alter_column("people", "name", new_column_name="login", type_=sa.String(40), nullable=False)
    op.create_unique_constraint("one_login", "people", ["login"])
    op.create_index("by_boss", "people", ["boss"])
    op.create_foreign_key("has_boss", "people", "people", ["boss"], ["id"], ondelete="SET NULL")
    op.create_check_constraint("positive", "people", "login <> ''")
    op.execute("UPDATE people SET boss = 2 WHERE id > 3")


def downgrade(op):
    op.drop_constraint("positive", "people", type_="check")
    op.drop_constraint("has_boss", "people", type_="foreignkey")
    op.drop_index("by_boss", "people")
    op.drop_constraint("one_login", "people", type_="unique")
    op.alter_column("people", "login", new_column_name="name", type_=sa.String(20))
    op.drop_column("people", "boss")


def run_online(migration, connection):
    migration(Operations(MigrationContext.configure(connection)))


def run_offline(migration, connection):
    """Render `migration` as a script, which must not need the schema file, and execute it on `connection`."""
    url = f"{'mariadb' if connection.dialect.is_mariadb else 'mysql'}+{connection.dialect.driver}:///missing.yaml"
    options = {"as_sql": True, "literal_binds": True, "output_buffer": (script := io.StringIO())}
    migration(Operations(MigrationContext.configure(url=url, opts=options, dialect_opts={"paramstyle": "named"})))
    for statement in script.getvalue().split(";\n")[:-1]:
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})


@pytest.mark.parametrize("run", [run_online, run_offline])
def test_alembic_upgrade_and_downgrade(engines, run):
    def iterate_states(engine):
        with engine.begin() as connection:
            for migration in (upgrade, downgrade):
                run(migration, connection)
                table = sa.Table("people", sa.MetaData(), autoload_with=connection)
                yield connection.execute(table.select().order_by("id")).all()
                yield (
                    str(sa.schema.CreateTable(table).compile(connection)),
                    sorted(index.name for index in table.indexes),
                )
            table.drop(connection)

    expected, actual = (list(iterate_states(engine)) for engine in engines)
    assert expected[0][-1] == (5, "it's 5%", 2)
    assert actual == expected


def test_pandas(cluster, engines):
    frame = pd.DataFrame(
        {
            "id": range(50),
            "place": ["north", None, "süd"] * 16 + ["50%", "it's"],
            "value": [n / 4 if n % 7 else None for n in range(50)],
            "taken": pd.date_range("2024-02-27", periods=50, freq="7h"),
        }
    )

    def iterate_frames(engine):
        assert frame.to_sql("readings", engine, index=False, chunksize=20) == 50
        frame[:30].to_sql("readings", engine, index=False, if_exists="replace", method="multi")
        frame[30:].to_sql("readings", engine, index=False, if_exists="append")
        yield pd.read_sql_table("readings", engine).sort_values("id", ignore_index=True)
        yield pd.read_sql("SELECT place, AVG(value), MAX(taken) FROM readings GROUP BY place ORDER BY place", engine)
        with engine.connect().execution_options(stream_results=True) as connection:
            later = sa.text("SELECT * FROM readings WHERE id > :id ORDER BY taken DESC")
            yield from pd.read_sql(later, connection, params={"id": 9}, chunksize=25)

    for expected, actual in zip(*map(iterate_frames, engines), strict=True):
        pd.testing.assert_frame_equal(actual, expected)
    assert cluster.count_stored_rows("readings") == [25, 25]


def test_flask_sqlalchemy(cluster, monkeypatch):
    monkeypatch.chdir(cluster.path.parent)
    app = flask.Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = "mysql+shardsql:///schema.yaml"
    db = flask_sqlalchemy.SQLAlchemy(app)

    class Post(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        title = db.Column(db.String(20), unique=True)

    @app.get("/<int:post_id>")
    def read(post_id):
        return db.get_or_404(Post, post_id).title

    with app.app_context():
        db.create_all()
        db.session.add_all(posts := [Post(title=f"post {n}") for n in range(8)])
        db.session.commit()
        page = db.paginate(db.select(Post).order_by(Post.title.desc()), page=2, per_page=3)
        assert (page.total, [post.title for post in page]) == (8, ["post 4", "post 3", "post 2"])
        assert app.test_client().get(f"/{posts[5].id}").text == "post 5"
        assert app.test_client().get("/0").status_code == 404
        db.session.close()
        db.engine.dispose()
    assert all(cluster.count_stored_rows("post"))


def test_sqlmodel(cluster):
    class Team(sqlmodel.SQLModel, table=True):
        id: int | None = sqlmodel.Field(default=None, primary_key=True)
        name: str

    class Hero(sqlmodel.SQLModel, table=True):
        id: int | None = sqlmodel.Field(default=None, primary_key=True)
        name: str = sqlmodel.Field(index=True)
        team_id: int | None = sqlmodel.Field(default=None, foreign_key="team.id")
        team: Team | None = sqlmodel.Relationship()

    engine = sqlmodel.create_engine(cluster.engine_url)
    sqlmodel.SQLModel.metadata.create_all(engine)
    with sqlmodel.Session(engine) as session:
        teams = [Team(name="red"), Team(name="blue"), None]
        session.add_all(heroes := [Hero(name=f"hero {n}", team=teams[n % 3]) for n in range(6)])
        session.commit()
        session.refresh(heroes[4])
        assert heroes[4].team.name == "blue"
        session.delete(heroes[0])
        reds = sqlmodel.select(Hero.name).join(Team).where(Team.name == "red")
        assert session.exec(reds).all() == ["hero 3"]
    engine.dispose()
    assert all(cluster.count_stored_rows("hero"))
