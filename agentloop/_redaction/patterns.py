"""Regular expressions that match secrets and tracebacks, each with its replacement.

Every pattern starts at a literal or at the start of a word, and repeats are bounded or consume
what they scan, so the time is linear in the text.
"""

HIDDEN = "***"

_NAME = (
    r"(?:pass(?:word|wd|phrase)|pwd|secret|token|credentials?|signature|authorization|sessionid"
    r"|(?:api|access|account|secret|private|subscription|license|app|auth|client|master|signing"
    r"|encryption|functions)[ _-]?key(?:[_-]?id)?|[_-](?:pass|auth))"
)
_QUOTE = r"""\\{0,3}["']"""
_OPEN = rf"b?{_QUOTE}"
# To the closing quote, or the end of the line if the text was cut before it.
_QUOTED = (
    r"""(?P<open>b?(?P<quote>\\{0,3}["']))(?:(?!(?P=quote))(?:\\.|[^\n]))*+(?P<close>(?P=quote))?"""
)
_HIDE_QUOTED = rf"\g<lead>\g<open>{HIDDEN}\g<close>"
_HIDE_VALUE = rf"\g<lead>{HIDDEN}"
_BARE = r"""[^\s"'&]*[^\s"'&,;)\]}\\]"""
# "password: must be longer" is advice, and the model needs it.
_PROSE = (
    r"(?:must|should|is|was|has|the|an?|no|not|none|null|true|false|missing|required|invalid"
    r"|expired|field|value|input|too|cannot|string|expected|this|please|yes|bearer|basic)(?![^\s,.)])"
)
_LINE = r"(?:\n|\\n)"
_REST = r"(?:(?!\\n)[^\n])*+"

SUBSTITUTIONS = (
    # Terminal escapes and characters that a database or an encoder would refuse
    (r"\x1b\[[0-9;?]{0,30}[a-zA-Z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", ""),
    (r"[\ud800-\udfff]", "\ufffd"),
    # Tracebacks: Python's, also in a group or in a repr, then those of other runtimes
    (rf"(?:Exception Group )?Traceback \(most recent call last\):{_LINE}?", ""),
    (
        rf"(?m)(?:^|(?<=\\n)| {{2}})[ |]{{0,40}}File \\?\"[^\"\n]{{1,500}}\", line \d+{_REST}"
        rf"(?:{_LINE}(?: {{4}}(?! {{0,40}}[|+])| {{2,40}}\| {{5}})(?![ |]{{0,40}}File )"
        rf"{_REST})*+{_LINE}?",
        "",
    ),
    (rf"{_LINE}(?: {{2,8}}|\t|\\t)at (?=[^\n]{{0,300}}(?::\d+|\)(?:\n|\\n|$))){_REST}", ""),
    (r"\n(?:Stacktrace:|#\d+ 0x[0-9a-f]+ [^\n]*)", ""),
    # Private keys, also where the text was cut inside one
    (
        r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----"
        r".*?(?:-----END [A-Z ]{1,50}-----|\Z)",
        HIDDEN,
    ),
    (
        r"(?m)^(?=[a-f0-9]{0,63}[g-zG-Z+/])[A-Za-z0-9+/]{64,76}$(?=\n[A-Za-z0-9+/=-]{4,76}\s)",
        HIDDEN,
    ),
    # Credentials in a URL or DSN. A password may hold `/` or `@`, but a port is not a password.
    (r"(?P<lead>:(?://|\\/\\/))[^\s/:]{0,256}:(?!\d{1,5}[/?'\",)])\S{0,1024}(?=@)", _HIDE_VALUE),
    (r"(?P<lead>:(?://|\\/\\/))[^\s/?'\"]{1,2048}(?=@)", _HIDE_VALUE),
    (r"(?P<lead>://)[\w.-]{1,64}:(?!\d{1,5}[/?])[^\n@/]{1,64}(?=@[\w.-]+[:/])", _HIDE_VALUE),
    (r"(?i)(?P<lead>%3A%2F%2F)[\w.%-]{1,512}?(?=%40)", _HIDE_VALUE),
    (
        r"(?<![\w/:.-])(?P<lead>(?!mailto:)[\w.-]{1,64}[:/])(?!/)[^\s@'\"]{1,256}"
        r"(?=@(?:tcp\(|unix\(|//|(?!sha\d)[\w.-]{1,253}(?::\d|/)))",
        _HIDE_VALUE,
    ),
    (r"(?P<lead>nonnumeric port: ')[^\n]{1,256}(?=@)", _HIDE_VALUE),
    # Query values, and secrets that are part of a path
    (
        r"(?P<lead>(?:[?&]|&amp;|\\u0026)[\w.%$\[\]-]{1,100}=)(?:[^\s&\"'<>]|'(?=[\w%]))*"
        r"[^\s&\"'<>),.:\\]",
        _HIDE_VALUE,
    ),
    (r"(?P<lead>/(?:services|workflows|triggers)/T[A-Z0-9]{2,20}/)[\w/-]+", _HIDE_VALUE),
    (
        r"(?P<lead>/api/(?:v\d+/)?webhooks/\d+/|/webhookb2/|/bot(?=\d{5,12}(?::|%3A)))[\w:%@/-]+",
        _HIDE_VALUE,
    ),
    # Headers
    (
        rf"(?i)(?P<lead>\b(?:authorization|(?:set-)?cookie)(?::[ \t]*+|=))"
        rf"(?!{_OPEN}|{_PROSE}[ ][a-z]+\s)"
        r"(?:[^\n\"'\\]|(?<==)\"[^\"\n]{0,500}\")+",
        _HIDE_VALUE,
    ),
    (
        r"(?P<lead>\b(?i:bearer)(?:[ \t]+|%20))(?![A-Za-z][a-z]{0,13}(?:[\s,=]|\.?$|\.\s))"
        r"[\w.~+/=:|%-]{3,}",
        _HIDE_VALUE,
    ),
    (
        r"(?P<lead>\b(?:Basic|Token|Bot|ApiKey) )"
        r"(?=[a-zA-Z]{0,200}[\d+=]|[a-z]{0,9}[A-Z]\w{1,30}[A-Z])"
        r"[\w.+/=-]{12,}",
        _HIDE_VALUE,
    ),
    (rf"(?i)(?P<lead>header value:? ){_QUOTED}", _HIDE_QUOTED),
    # A value by its name: in a dict, a pair, a call, a DSN, a command line, SQL or XML
    (
        rf"(?i)(?P<lead>(?:{_NAME}|cookie)(?:{_QUOTE})?"
        rf" {{0,8}}(?:=>|[:=])\s?\[?)" + _QUOTED,
        _HIDE_QUOTED,
    ),
    (
        rf"(?i)(?P<lead>(?:\({_OPEN}|--)[\w-]{{0,40}}(?:{_NAME}|cookie){_QUOTE}, ){_QUOTED}",
        _HIDE_QUOTED,
    ),
    (rf"(?i)(?P<lead>(?:--[\w-]{{0,40}}{_NAME}|\bpassword|identified by) ){_QUOTED}", _HIDE_QUOTED),
    (rf"(?i)(?P<lead>\bauth=\({_OPEN}[^'\"\n]{{0,100}}{_QUOTE}, ){_QUOTED}", _HIDE_QUOTED),
    (rf"(?i)(?P<lead>{_NAME}=)\{{[^}}\n]{{0,256}}\}}", _HIDE_VALUE),
    (rf"(?i)(?P<lead>{_NAME} ?= ?)(?!{_OPEN}|=|{_PROSE}){_BARE}", _HIDE_VALUE),
    (rf"(?i)(?P<lead>--[\w-]{{0,40}}{_NAME} )(?!-|{_PROSE}){_BARE}", _HIDE_VALUE),
    (
        rf"(?i)(?P<lead>{_NAME}(?: provided)?(?:{_QUOTE})?: {{0,8}})(?!{_OPEN}|{_PROSE}|[\[{{])"
        rf"(?=\S{{5}}){_BARE}",
        _HIDE_VALUE,
    ),
    (
        r"(?i)(?P<lead>\b(?:api[ _-]?key|token|secret) ['\"`]?)(?=[a-z_-]{0,60}\d)[\w.+/=-]{16,}",
        _HIDE_VALUE,
    ),
    (rf"(?i)(?P<lead><[\w:]{{0,30}}{_NAME}(?:provided)?>)[^<]+", _HIDE_VALUE),
    (rf"(?i)(?P<lead>{_NAME}\n[^\n]{{0,300}}?input_value=){_QUOTED}", _HIDE_QUOTED),
    (
        r"(?P<lead>(?<![\w-])(?:-u|--user|--proxy-user)(?:', '| |=)['\"]?"
        r"[^\s:'\"]{0,100}:)[^\s'\"]+",
        _HIDE_VALUE,
    ),
    (r"(?P<lead>\b(?:mysql|mariadb)\w{0,10}\b[^\n]{0,200}?[ ']-p)[^\s'\"]+", _HIDE_VALUE),
    (
        r"(?P<lead>\b(?:(?:sshpass|login|mongo\w{0,8})\b[^\n]{0,100}?[ ']-p"
        r"|redis-cli[^\n]{0,100}?[ ']-a)"
        r"(?:', '| ))[^\s'\"]+",
        _HIDE_VALUE,
    ),
    # Keys of a well-known shape
    (
        r"(?:(?<![A-Za-z0-9])|(?<=\\n)|(?<=%[0-9A-F]{2}))(?:"
        r"sk-(?:proj|ant|or|svcacct|admin|live|test)-[\w*-]{4,}"
        r"|(?:sk|pplx|xai|tvly|fc|key)-(?=[a-z-]{0,60}[A-Z0-9])[\w*-]{16,}|sk-[a-z]{20,}"
        r"|[sr]k_(?:live|test)_[\w*]{4,}|(?:whsec|gh[pousr]|github_pat|gsk|shp(?:at|ss|ca))_\w{12,}"
        r"|(?:hf|npm|r8|ntn|secret|lin_api|dop_v1|sbp|sb_secret|pcsk|lsv2_pt)_[A-Za-z0-9]{20}\w*"
        r"|(?:xox[a-z]|xapp|glpat|GOCSPX)-[\w.-]{8,}|pypi-Ag[\w-]{20,}|dapi[0-9a-f]{32}"
        r"|(?:AKIA|ASIA)[A-Z0-9]{12,}|AIza[\w-]{20,}|(?:ya29|hvs|SG)\.[\w.-]{20,}|1//0[\w-]{20,}"
        r"|eyJ[\w-]{8,}+(?:\.[\w.-]*)?|SK[0-9a-f]{32}|\d{8,10}:AA[\w-]{30,})",
        HIDDEN,
    ),
)
