from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from tests.support.waiting import wait_until

BERLIN = ZoneInfo("Europe/Berlin")

OLD_INVOICE = """
INSERT INTO invoices (order_id, amount, issued_at)
SELECT id, %s, now() - %s FROM orders WHERE number = 1 RETURNING issued_at"""


def night_after(instant):
    night = datetime.combine(instant.astimezone(BERLIN).date(), time(4), BERLIN)
    return night if night > instant else night + timedelta(days=1)


def test_after_an_outage_each_night_settles_its_own_invoices(shop, visitor):
    expected = []
    for amount, hours_ago in [(111, 75), (222, 50)]:
        ((issued_at,),) = shop.sql(OLD_INVOICE, amount, timedelta(hours=hours_ago))
        expected.append((night_after(issued_at), amount))

    wait_until(lambda: shop.count("outbox.schedules"))
    with shop.stopped("relay"):
        shop.sql("UPDATE outbox.schedules SET reached = now() - interval '100 hours'")  # as if it had been down since

    wait_until(lambda: not shop.count("invoices WHERE amount IN (111, 222) AND settlement_id IS NULL"))
    assert shop.sql("SELECT cutoff, amount FROM settlements WHERE amount > 0 ORDER BY cutoff LIMIT 2") == expected
    assert "222.00" in visitor.get("/settlements").text
