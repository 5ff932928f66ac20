from django.db import models


class Order(models.Model):
    email = models.EmailField()
    total = models.DecimalField(max_digits=10, decimal_places=2)


class Invoice(models.Model):
    order = models.ForeignKey(Order, on_delete=models.PROTECT)  # not unique, so a second effect would show
    total = models.DecimalField(max_digits=10, decimal_places=2)
