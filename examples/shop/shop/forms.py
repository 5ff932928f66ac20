import re
from decimal import Decimal
from uuid import UUID, uuid5

from flask import request
from flask_wtf import FlaskForm
from wtforms import EmailField, Field, HiddenField, StringField, ValidationError
from wtforms.validators import InputRequired, Length, Regexp

# Narrower than the standard, so that it is one plain address in a mail header.
ADDRESS = Regexp(r"(?a)[\w+-]+(\.[\w+-]+)*@[\w-]+(\.[\w-]+)+\Z", message="Enter one address, such as ann@example.com.")
ONE_LINE = Regexp(r"[^\x00-\x1f]+\Z", message="Enter one line, with no tabs or control characters.")
SHORT = Length(max=200, message="Enter at most 200 characters.")
AN_ID = Regexp(r"[0-9a-f]{32}\Z", message="Reload the page, and try again.")
LARGEST_AMOUNT = Decimal("999999.99")


def trimmed(text: str | None) -> str | None:
    return text and text.strip()


def not_blank(form: FlaskForm, field: Field) -> None:
    if not any(character.isprintable() and not character.isspace() for character in field.data):
        raise ValidationError("Enter some text. Spaces alone are not enough.")


def price(form: FlaskForm, field: Field) -> None:
    if not re.fullmatch(r"-?[0-9]+(\.[0-9]{1,2})?", field.data):
        raise ValidationError("Enter a number with a point and at most two decimals, such as 19.90.")
    if Decimal(field.data) <= 0:
        raise ValidationError("Enter an amount above zero.")
    if Decimal(field.data) > LARGEST_AMOUNT:
        raise ValidationError(f"Enter at most {LARGEST_AMOUNT}.")


class Submission(FlaskForm):
    # It is in the page's address, so a double click, a resent POST and the Back button all carry the same one.
    id = HiddenField(default=lambda: request.args.get("form"), validators=[InputRequired(), AN_ID])
    email = EmailField("Email", [InputRequired(), Length(max=254), ADDRESS])

    def renew_id(self) -> None:
        """For changed input under a used id. The new id depends on that input, so a resent POST gets the same again."""
        typed = [field.data for field in self if not field.flags.hidden]
        self.id.data = uuid5(UUID(self.id.data), ascii(typed)).hex


class OrderForm(Submission):
    item = StringField("Item", [InputRequired(), not_blank, SHORT, ONE_LINE], filters=[trimmed])
    amount = StringField("Amount in EUR", [InputRequired(), price], filters=[trimmed])


class ReportForm(Submission):
    title = StringField("Title", [InputRequired(), not_blank, SHORT, ONE_LINE], filters=[trimmed])
