from django.db import transaction
from django.forms import modelform_factory
from django.http import HttpRequest, JsonResponse
from django.views.decorators.http import require_POST

import outbox.django
from shop.events import OrderPlaced
from shop.models import Order

OrderForm = modelform_factory(Order, fields=["email", "total"])


@require_POST
def place_order(request: HttpRequest) -> JsonResponse:
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    with transaction.atomic():
        order = form.save()
        outbox.django.record(OrderPlaced(order.pk, order.total))
    return JsonResponse({"id": order.pk}, status=201)
