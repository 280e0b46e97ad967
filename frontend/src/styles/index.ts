import bars from "./bars.css";
import base from "./base.css";
import cards from "./cards.css";
import health from "./health.css";
import listing from "./listing.css";
import narrow from "./narrow.css";
import sidebar from "./sidebar.css";

export const STYLES = [base, sidebar, bars, cards, health, listing, narrow].join("");
