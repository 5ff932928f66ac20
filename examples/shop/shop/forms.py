from uuid import uuid4

from flask_wtf import FlaskForm
from wtforms import EmailField, HiddenField, StringField
from wtforms.validators import InputRequired, Length, Regexp

# Narrower than the standard, so that it is one plain address in a mail header.
ADDRESS = Regexp(r"(?a)[\w+-]+(\.[\w+-]+)*@[\w-]+(\.[\w-]+)+\Z", message="Enter one address.")
ONE_LINE = Regexp(r"[^\x00-\x1f]+\Z", message="Enter one line of text.")
PRICE = Regexp(r"[0-9]{1,6}(\.[0-9]{1,2})?\Z", message="Enter an amount, such as 19.90.")
AN_ID = Regexp(r"[0-9a-f]{32}\Z", message="Reload the page, and try again.")


class Submission(FlaskForm):
    # Drawn when the form is shown, so a double click or a resent POST carries the same one.
    id = HiddenField(default=lambda: uuid4().hex, validators=[InputRequired(), AN_ID])
    email = EmailField("Email", [InputRequired(), Length(max=254), ADDRESS])


class OrderForm(Submission):
    item = StringField("Item", [InputRequired(), Length(max=200), ONE_LINE])
    amount = StringField("Amount in EUR", [InputRequired(), PRICE])


class ReportForm(Submission):
    title = StringField("Title", [InputRequired(), Length(max=200), ONE_LINE])
