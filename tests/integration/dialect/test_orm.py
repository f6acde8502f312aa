"""Each ORM scenario gives the same result as on one server, through a synchronous engine and an async one."""

import asyncio
from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy import delete, func, select, update
from sqlalchemy.dialects.mysql import insert
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, aliased, joinedload, selectinload, subqueryload
from sqlalchemy.orm.exc import StaleDataError

import shardsql
from tests.support import LAYOUTS
from tests.support.shop_models import TABLES, Base, Item, Message, Order, Product, Status, Tag, User

STEPS = []


def register_step(function):
    """Add `function` to STEPS. A step returns its results without generated ids, which differ between the engines."""
    STEPS.append(function)
    return function


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    return make_module_cluster({"by_user": LAYOUTS["hash"]}, TABLES)


@pytest.fixture(scope="module")
def engines(cluster):
    plain, sharded = sa.create_engine(cluster.reference_url), shardsql.create_engine(cluster.path)
    for engine in (plain, sharded):
        Base.metadata.create_all(engine)
        with Session(engine) as session:
            populate_shop(session)
    yield plain, sharded
    plain.dispose()
    sharded.dispose()


def populate_shop(session):
    products, tags = [Product(name=name) for name in ("ink", "pen", "pad")], [Tag(name="new"), Tag(name="vip")]
    users = [
        User(email=f"u{n}@example.com", city=("Oslo", "Lima", None)[n % 3], profile={"age": 20 + n}, tags=tags[: n % 3])
        for n in range(7)
    ]
    for n in range(14):
        items = [Item(product=products[(n + k) % 3], quantity=k + 1) for k in range(n % 4)]
        status = list(Status)[n % 3]
        users[n % 6].orders.append(Order(number=n, total=Decimal(n * 37 % 50) / 4, status=status, items=items))
    session.add_all(users)
    session.flush()
    session.add_all(Message(sender_id=users[n].id, recipient_id=users[n - 1].id, body=f"m{n}") for n in range(7))
    session.commit()


def get_user(session, number):
    return session.scalars(select(User).filter_by(email=f"u{number}@example.com")).one()


def describe_users(users):
    return [(u.email, [(o.number, [(i.product.name, i.quantity) for i in o.items]) for o in u.orders]) for u in users]


def count_models(session):
    return [session.query(model).count() for model in (User, Order, Item, Message)]


def catch_integrity_error(session, *objects):
    with pytest.raises(sa.exc.IntegrityError) as raised, session.begin_nested():
        session.add_all(objects)
    return raised.value.orig.args[0]


@register_step
def get_by_an_id_that_is_not_the_shard_key(session):
    order_id, item_id = session.execute(select(Order.id, Item.id).join(Item).where(Order.number == 5)).one()
    return session.get(Order, order_id).user.email, session.get(Item, item_id).quantity, session.get(Order, -1)


@register_step
def lazy_loads(session):
    return describe_users(session.scalars(select(User).order_by(User.email)))


@register_step
def eager_loads_with_a_limit(session):
    trees = []
    for load in (joinedload, selectinload, subqueryload):
        session.expunge_all()
        page = session.query(User).options(load(User.orders).options(load(Order.items))).order_by(User.email.desc())
        trees.append(describe_users(page.offset(1).limit(3)))
    return trees


@register_step
def count_and_exists(session):
    paid = session.query(Order).filter(Order.status == Status.paid)
    without_orders = session.query(User.email).filter(~User.orders.any()).all()
    return count_models(session), paid.count(), session.query(paid.exists()).scalar(), without_orders


@register_step
def aggregates(session):
    totals = select(User.city, func.count(), func.sum(Order.total), func.avg(Order.total)).join(Order)
    sold = select(Product.name, func.sum(Item.quantity)).join(Item).group_by(Product.name).order_by(Product.name)
    return session.execute(totals.group_by(User.city).order_by(User.city)).all(), session.execute(sold).all()


@register_step
def window_over_a_cte(session):
    rank = func.rank().over(partition_by=Order.status, order_by=Order.total).label("place")
    ranked = select(Order.number, rank).cte()
    return session.execute(select(ranked).where(ranked.c.place < 3).order_by(ranked.c.number)).all()


@register_step
def join_across_libraries(session):
    sender, recipient = aliased(User), aliased(User)
    joined = select(sender.email, recipient.email).select_from(Message).join(sender, Message.sender_id == sender.id)
    return session.execute(joined.join(recipient, Message.recipient_id == recipient.id).order_by(Message.body)).all()


@register_step
def many_to_many(session):
    first, second = get_user(session, 2), get_user(session, 3)
    first.tags.pop()
    second.tags.append(Tag(name="late"))
    session.flush()
    session.expire_all()
    return [
        (tagged_user.email, [tag.name for tag in tagged_user.tags])
        for tagged_user in session.query(User).order_by(User.email)
    ]


@register_step
def json_and_enums(session):
    older = select(User.email).where(User.profile["age"].as_integer() > 23).order_by(User.email)
    return session.scalars(older).all(), session.scalars(select(Order.status).distinct().order_by(Order.status)).all()


@register_step
def streaming(session):
    result = session.scalars(select(Order.number).order_by(Order.total, Order.number).execution_options(yield_per=4))
    return list(result.partitions())


@register_step
def new_objects_get_their_own_ids(session):
    owners = session.query(User).order_by(User.email).all()
    orders = [Order(user=owner, number=100 + n, total=n) for n, owner in enumerate(owners)]
    session.add_all(orders)
    session.flush()
    ids = [order.id for order in orders]
    session.expunge_all()
    return [(order.number, order.user.email) for order in (session.get(Order, order_id) for order_id in ids)]


@register_step
def server_default_is_fetched(session):
    session.add(new := User(email="new@example.com"))
    session.flush()
    return type(new.joined), new.version


@register_step
def an_order_moves_to_each_other_user(session):
    order, results = session.query(Order).filter_by(number=3).one(), []
    for number in range(7):
        order.user = get_user(session, number)
        session.flush()
        session.expire_all()
        results.append(describe_users([order.user]))
    return results, count_models(session)


@register_step
def deleting_cascades(session):
    session.delete(get_user(session, 1))
    order = session.query(Order).filter_by(number=3).one()
    order.items.pop()
    session.flush()
    return count_models(session)


@register_step
def bulk_statements(session):
    in_oslo = select(User.id).where(User.city == "Oslo")
    updated = session.execute(update(Order).where(Order.user_id.in_(in_oslo)).values(total=Order.total + 1)).rowcount
    unchanged = session.execute(update(Order).values(status=Status.new)).rowcount
    deleted = session.execute(delete(Order).where(Order.total < 4)).rowcount
    session.execute(insert(User), [{"email": f"bulk{n}@example.com", "version": 1} for n in range(20)])
    return updated, unchanged, deleted, count_models(session), session.scalar(select(func.sum(Order.total)))


@register_step
def upsert_on_a_unique_key(session):
    rows = insert(User).values([{"email": f"u{n}@example.com", "city": "Rome", "version": 1} for n in (5, 6, 7)])
    count = session.execute(rows.on_duplicate_key_update(city=rows.inserted.city)).rowcount
    return count, session.execute(select(User.email, User.city).order_by(User.email)).all()


@register_step
def constraints_hold_across_libraries(session):
    duplicates = [catch_integrity_error(session, User(email=f"U{n}@example.com")) for n in range(3)]
    no_parent = catch_integrity_error(
        session, Item(order_id=-1, product_id=session.scalar(select(func.min(Product.id))), quantity=1)
    )
    no_recipient = catch_integrity_error(session, Message(sender_id=get_user(session, 0).id, recipient_id=-1, body=""))
    return duplicates, no_parent, no_recipient, count_models(session)


@register_step
def savepoint_undoes_every_datanode(session):
    session.execute(update(User).values(city="before"))
    nested = session.begin_nested()
    session.execute(update(User).values(city="after"))
    nested.rollback()
    return session.scalars(select(User.city)).all()


@register_step
def version_counter_sees_a_lost_update(session):
    stale_user = get_user(session, 4)
    session.execute(update(User.__table__).values(version=9))
    stale_user.city = "Bern"
    with pytest.raises(StaleDataError) as raised:
        session.flush()
    return str(raised.value)


@register_step
def locked_change_is_committed(session):
    results = []
    for change in (5, -5):
        for order in session.scalars(select(Order).order_by(Order.number).limit(4).with_for_update()):
            order.total += change
        session.commit()
        results.append(session.scalar(select(func.sum(Order.total))))
    return results


@register_step
def reflection(session):
    inspector = sa.inspect(session.connection())
    names = sorted(inspector.get_table_names())
    reads = (inspector.get_columns, inspector.get_pk_constraint, inspector.get_foreign_keys, inspector.get_indexes)
    return names, [read(name) for name in names for read in reads]


@pytest.mark.parametrize("transport", ["threads", "asyncio"])
@pytest.mark.parametrize("run", STEPS, ids=lambda run: run.__name__)
def test_step(cluster, engines, run, transport):
    plain, sharded = engines
    with Session(plain) as session:
        expected = run(session)
    if transport == "threads":
        with Session(sharded) as session:
            actual = run(session)
    else:
        actual = asyncio.run(_run_on_async_engine(cluster, run))
    assert expected
    assert repr(actual) == repr(expected)


async def _run_on_async_engine(cluster, run):
    engine = create_async_engine(cluster.engine_url)
    try:
        async with AsyncSession(engine) as session:
            return await session.run_sync(run)
    finally:
        await engine.dispose()


def test_foreign_keys_hold_after_a_row_has_moved(engines):
    """A move turns the servers' checks off for a moment, and MySQL's `= DEFAULT` does not turn them on again."""
    with Session(engines[1]) as session:
        an_order_moves_to_each_other_user(session)
        assert [catch_integrity_error(session, Order(user_id=-n, number=-n, total=0)) for n in range(1, 7)] == [
            1452
        ] * 6
