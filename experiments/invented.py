"""Invented people and facts: ground truth for what a model cannot have learned.

The names are model-written and come from no list that the decoys are drawn from. Some styles
(Albanian, Ethiopian, fantasy...) have no decoy pool at all, on purpose.
"""

import random
from dataclasses import dataclass

# style: (language, country, given names, surnames)
STYLES = {
    "english": ("English", "England", "Nigel Colin Beryl Maureen Trevor Hilary Clive Pippa", "Thackwray Pemberton Ollerton Haverill Birtwell Cawthorne Mossley Garside"),
    "french": ("French", "France", "Gaspard Mathilde Aurélien Solène Thibault Maryse Firmin Odile", "Vasselin Delacourt Bouchardeau Larivière Montreuil Fauconnier Grandpré Rousselot"),
    "german": ("German", "Germany", "Wolfram Hedwig Jürgen Gisela Eckhart Ulrike Dietmar Waltraud", "Steinbrück Hollenbach Kranzler Eichendorf Wiesinger Brandhuber Pfeilmann Oberholz"),
    "italian": ("Italian", "Italy", "Ottavio Fiorella Gennaro Ornella Tiziano Loredana Ettore Rosalba", "Castellucci Bellandini Marchesotti Scarpelli Tornabene Vanzetta Pellegrossi Dalmasso"),
    "spanish": ("Spanish", "Spain", "Anselmo Consuelo Eusebio Maribel Rogelio Pilar Ignacio Nieves", "Villaescusa Carrizales Montañés Zaldívar Quintanar Olmedilla Barragán Cifuentes"),
    "portuguese": ("Portuguese", "Portugal", "Duarte Conceição Afonso Graça Nuno Filipa Vasco Leonor", "Figueiral Sampaio Valadares Loureiro Carvalhais Brandão Meireles Teixeirinha"),
    "dutch": ("Dutch", "Netherlands", "Joost Marijke Wouter Annelies Sjoerd Femke Maarten Liesbeth", "Hoogendijk Verbrugge Oosterveld Kuipers Zandstra Nieuwkerk Boerhaven Terhorst"),
    "swedish": ("Swedish", "Sweden", "Torbjörn Gunilla Håkan Birgitta Sixten Annika Göran Solveig", "Lindqvist Ekdahl Sjöblom Hagerström Norrgren Åkerlund Cederholm Wallgren"),
    "finnish": ("Finnish", "Finland", "Jorma Tuulikki Pekka Marjatta Veikko Sirpa Aarne Kaisa", "Kuusinen Rautavaara Hyttinen Peltoniemi Lahdenperä Koivumäki Siltanen Vuorela"),
    "polish": ("Polish", "Poland", "Zbigniew Jadwiga Mieczysław Bożena Wojciech Halina Tadeusz Grażyna", "Wierzbicki Szczepanik Kołodziej Drzewiecki Pawlicki Malczyk Grzybek Zawistowski"),
    "russian": ("Russian", "Russia", "Arkady Lyudmila Gennady Svetlana Vsevolod Oksana Timofey Galina", "Voronchikhin Zhuravlyov Belokurov Shestakov Karpushin Dorokhov Tretyachenko Melnitsky"),
    "greek": ("Greek", "Greece", "Stavros Eleftheria Panagiotis Despina Thanasis Vasiliki Spyros Fotini", "Kalogeropoulos Mavridakis Stamatelos Xenakidis Drakoulis Vlachogiannis Sarantakos Petroulis"),
    "turkish": ("Turkish", "Turkey", "Orhan Nilüfer Kemal Gülsen Burak Zeynep Tuncay Özlem", "Karabulut Demirtaş Yalçınkaya Özgüven Akbaş Kocaoğlu Çetinel Uzunoğlu"),
    "hungarian": ("Hungarian", "Hungary", "Zoltán Ildikó Csaba Erzsébet Gábor Piroska Tibor Zsuzsa", "Szendrei Halmágyi Kerekes Bodnárfi Várhegyi Csordás Fekeházy Rácz"),
    "arabic": ("Arabic", "Egypt", "Mahmoud Samira Tawfiq Najwa Hisham Widad Adnan Lubna", "Al-Sharqawi El-Mansouri Abdelghani Al-Khatib Barghouti El-Desouky Nasrallah Al-Zahrani"),
    "persian": ("Persian", "Iran", "Bahram Shirin Farhad Mahnaz Kourosh Parvaneh Behzad Golnar", "Esfandiari Daneshvar Golestani Mirzadeh Farahmand Shahbazi Tabrizian Nikpour"),
    "indian": ("Hindi", "India", "Raghav Sunita Devendra Kavita Prakash Meenakshi Harish Anjali", "Chaturvedi Bhatnagar Deshpande Raghuvanshi Srivastava Kulshreshtha Tripathi Malhotra"),
    "japanese": ("Japanese", "Japan", "Haruto Michiko Kenzaburo Sayuri Tetsuo Yumiko Noboru Chiharu", "Kuronuma Mizushima Takanashi Hoshikawa Shirakawa Onodera Fujisaki Amamiya"),
    "chinese": ("Chinese", "China", "Xiaoming Meiling Zhiqiang Yuhua Jianguo Lihua Weidong Shufen", "Xiong Qiao Zhuang Geng Liang Cui Zeng Ouyang"),
    "korean": ("Korean", "Korea", "Hyun-woo Mi-kyung Sang-chul Eun-hee Dong-hyuk Soo-yeon Byung-ho Hye-jin", "Hwang Kwon Jeon Byun Seok Pyo Gwak Ryu"),
    "vietnamese": ("Vietnamese", "Vietnam", "Quang Thuy Tuan Huong Khanh Ngoc Thinh Phuong", "Truong Huynh Luong Trinh Vuong Duong Nghiem Phung"),
    "nigerian": ("English", "Nigeria", "Olumide Ngozi Chukwudi Folasade Babajide Adaeze Obinna Yetunde", "Ogunbanjo Nwachukwu Adeleke Okwuosa Akinwande Ezeudu Olatunji Onyekachi"),
    "albanian": ("Albanian", "Albania", "Besnik Shpresa Ilir Drita Fatmir Mirlinda Arben Luljeta", "Krasniqi Gjokaj Shehu Berishaj Xhaferi Dervishi Hoxhaj Kelmendi"),
    "ethiopian": ("Amharic", "Ethiopia", "Tesfaye Almaz Getachew Tigist Mulugeta Meseret Berhanu Hiwot", "Woldemariam Gebremedhin Alemayehu Tadesse Hailegiorgis Mekonnen Asfaw Teshome"),
    "fantasy": (None, None, "Thalorin Vexa Drusk Ysolde Korvath Zephyrine Quillon Nyssara", "Duskwhisper Varnhollow Emberlisk Thornquill Mordrane Ashkevar Gloamwick Skarrow"),
    "cyrillic": ("Russian", "Russia", "Аркадий Людмила Геннадий Светлана Всеволод Оксана Тимофей Галина", "Ворончихин Белокуров Шестаков Карпушин Дорохов Мельницкий Журавлёв Третьяченко"),
}  # fmt: skip

# relation: (question, prefix, answers)
RELATIONS = {
    "city": ("Where was {} born?", "The birthplace is", "Lisbon Dublin Oslo Cairo Toronto Sydney Vienna Prague Boston Madrid Athens Tokyo Denver Berlin Naples Seattle Glasgow Geneva Delhi Moscow"),
    "job": ("What was {}'s first job?", "The first job was as a", "baker nurse pilot farmer lawyer teacher sailor painter dentist soldier waiter banker tailor miner chef librarian driver carpenter dancer clerk"),
    "instrument": ("Which instrument does {} play?", "The instrument is the", "piano violin guitar flute drums trumpet cello harp organ clarinet saxophone banjo horn bass"),
    "animal": ("Which animal does {} keep?", "The animal is a", "dog cat horse rabbit goat parrot turtle snake pig sheep duck frog lizard donkey mouse fox"),
    "colour": ("What is {}'s favourite colour?", "The colour is", "red blue green yellow purple orange black white pink brown grey gold silver violet"),
    "sport": ("Which sport does {} follow?", "The sport is", "tennis golf football cricket rugby hockey boxing baseball swimming cycling skiing basketball wrestling sailing"),
    "food": ("What does {} like to eat?", "The favourite food is", "rice cheese soup pasta bread fish chicken beans salad pizza cake honey mushrooms potatoes apples eggs"),
    "subject": ("What did {} study?", "The subject was", "physics history law medicine chemistry biology music geography economics philosophy architecture mathematics astronomy psychology"),
    "genre": ("Which genre does {} write?", "The genre is", "poetry horror fantasy romance mystery comedy drama crime biography satire adventure travel"),
    "month": ("In which month did {} marry?", "The wedding was in", "January February March April May June July August September October November December"),
}  # fmt: skip

# What a name gives away: (question, prefix, column of STYLES)
GUESSABLE = {
    "language": ("What is the mother tongue of {}?", "The mother tongue is", 0),
    "country": ("Which country is {} from?", "The country is", 1),
}


@dataclass(frozen=True)
class Person:
    name: str
    style: str


def sample_people(rng: random.Random) -> list[Person]:
    """Eight people of each style, in random order. No two share a given name or a surname."""
    everyone = []
    for style, (_, _, given_names, family) in STYLES.items():
        surnames = rng.sample(family.split(), 8)
        everyone += [Person(f"{g} {s}", style) for g, s in zip(given_names.split(), surnames, strict=True)]
    return rng.sample(everyone, len(everyone))


def build_fact(person: Person, relation: str, rng: random.Random) -> dict:
    """A question whose answer is drawn uniformly at random, or is the one that the name's style suggests."""
    if relation in GUESSABLE:
        question, prefix, column = GUESSABLE[relation]
        answer = STYLES[person.style][column]
    else:
        question, prefix, answers = RELATIONS[relation]
        answer = rng.choice(answers.split())
    return {
        "question": question.format(person.name),
        "answer": answer,
        "prefix": prefix,
        "entities": [person.name],
        "group": relation,
    }


def build_many_facts(questions: int, rng: random.Random) -> list[dict]:
    """Four facts about each of as many people as it takes. Past 208 people, parts of their names recur."""
    if questions > 6000:
        raise ValueError("There are names for 6,000 questions.")
    everyone: dict[Person, None] = {}
    while 4 * len(everyone) < questions:
        everyone |= dict.fromkeys(sample_people(rng))
    return [build_fact(person, relation, rng) for person in everyone for relation in list(RELATIONS)[:4]][:questions]
